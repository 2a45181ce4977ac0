"""The one table of the usual sizes, and lengths of training. The rules beside it pick the rows."""

from __future__ import annotations

from typing import Any, NamedTuple


class Effort(NamedTuple):
    """Each field is an option. None leaves it to the next row that a rule picks."""

    steps: int | None
    learning_rate: float | None
    batch_size: int | None
    particles: int | None
    num_inducing: int | None
    num_features: int | None
    width: int | None
    forecast_share: float | None

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


_: None = None

# fmt: off
#                          steps  rate   batch  particles  inducing  features  width  forecasts
# After a Laplace fit, for a table, a table with networks left to learn, and a population:
REFINING =          Effort(100,   0.03,  _,     _,         _,        _,        _,     0.0)
FINISHING =         Effort(400,   0.01,  _,     _,         _,        _,        _,     _)
POPULATION =        Effort(200,   0.03,  _,     8,         24,       32,       _,     0.0)
# After that of a film's codes, for learned ones and for those of a scene:
LEARNED_CODES =     Effort(700,   0.05,  24,    1,         _,        _,        16,    _)
RETOUCHING =        Effort(300,   0.05,  16,    1,         _,        _,        16,    _)
# A table from a rough guess:
VECTORS =           Effort(1200,  0.02,  16,    4,         _,        128,      64,    _)
SDE_OF_VECTORS =    Effort(_,     _,     _,     2,         _,        _,        _,     _)
NOT_COMPILED =      Effort(500,   _,     _,     _,         _,        _,        _,     _)
LINEAR_ONLY =       Effort(140,   _,     _,     _,         4,        _,        _,     0.0)
FROM_LINEAR =       Effort(400,   0.03,  _,     1,         32,       _,        _,     _)
# The candidates of a contest that SVI trains. More steps were not seen to lower their scores.
ON_FORECASTS =      Effort(500,   _,     _,     _,         _,        _,        _,     _)
FROM_ODE =          Effort(200,   0.01,  8,     1,         _,        _,        _,     _)
MANY_CHANNELS =     Effort(500,   0.04,  5,     1,         32,       _,        _,     1.0)
# The paper's model of images:
IMAGES =            Effort(2000,  0.01,  32,    1,         16,       64,       256,   _)
SDE_OF_IMAGES =     Effort(1400,  _,     16,    _,         8,        _,        _,     _)
CONVOLUTIONS =      Effort(1200,  0.016, _,     _,         _,        _,        _,     _)
# fmt: on
