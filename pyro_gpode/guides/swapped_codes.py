"""The other guides of the state on images. Each works around the filter of the amortized one."""

from __future__ import annotations

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_gpode import tables
from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.guides.codes import FilteredCodes
from pyro_gpode.guides.reading import Read
from pyro_gpode.guides.states import TIE_SHARE, StateGuide
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.images.base import like
from pyro_gpode.models.ode import TIE
from pyro_gpode.solvers.smoother import smooth


class FreeCodes(FilteredCodes):
    """A free Gaussian for each training frame at which a window may begin, in the coordinates that
    the filter's Gaussian whitens. New sequences get the filter's own."""

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        super().__init__(model, data)
        self.source, self.times = data.fingerprint, model.scaling.times(data)
        self.loc, self.log_scale = (
            nn.Parameter(torch.zeros(*data.t.shape, self.size)) for _ in range(2)
        )

    def adjusted(self, loc: Tensor, scale: Tensor, rows: Batch) -> tuple[Tensor, Tensor]:
        shift, factor = (part[:, 0] for part in self._free_values(rows, rows.t[:, :1]))
        return loc + scale * shift, scale * factor

    def _free_values(self, rows: Batch, t: Tensor) -> tuple[Tensor, Tensor]:
        """A shift and a factor, `(sequence, time, state)`, at these times of each sequence."""
        if rows.source != self.source:
            zeros = self.loc.new_zeros(*t.shape, self.size)
            return zeros, zeros + 1
        times = like(self.times, t)[rows.indices]
        index = rows.indices[:, None], torch.searchsorted(times, t.contiguous())
        return self.loc[index], self.log_scale[index].exp()


class PointCodes(FreeCodes):
    def family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Delta(loc)


class ShootingCodes(FreeCodes):
    """Each later segment begins around the smoother's state at its first frame."""

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        super().__init__(model, data)
        assert model.plan.segment is not None
        self.every = model.plan.segment

    def sample_path(self, field: DrawnField, rows: Batch, read: Read) -> None:
        super().sample_path(field, rows, read)
        anchors, exists = (part[:, 1:] for part in rows.anchors(self.every))
        if not exists.shape[1]:
            return
        with torch.no_grad():
            means = smooth(self.filtered(field, rows, read))[0].nan_to_num()
        centre = means[:, torch.arange(len(rows))[:, None], anchors]
        shift, factor = self._free_values(rows, rows.t.gather(1, anchors))
        loc = (centre if len(centre) > 1 else centre[0]) + TIE * shift
        family = self.family(loc, TIE * TIE_SHARE * factor)
        pyro.sample("segments", family.mask(exists[..., None]).to_event(2))


class GuessedCodes(FilteredCodes):
    """The user's own guide gives the filter's first guess, and the family that is drawn from."""

    def __init__(self, model: LatentModel, data: Sequences, own: StateGuide) -> None:
        super().__init__(model, data)
        if not own.amortized:
            raise UsageError("On codes, training takes windows, so a guide has to be amortized.")
        self.own = own

    def family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return self.own.family(loc, scale)

    def first_guess(self, rows: Batch) -> Tensor:
        return self.own(rows)[0].detach()


GUIDES_OF_CODES = {
    "amortized": FilteredCodes,
    "per-sequence": FreeCodes,
    "map": PointCodes,
    "shooting": ShootingCodes,
}


def guide_of_codes(
    choice: str | Callable[[LatentModel, Sequences], StateGuide],
    model: LatentModel,
    data: Sequences,
) -> FilteredCodes:
    if isinstance(choice, str) and choice in GUIDES_OF_CODES:
        return GUIDES_OF_CODES[choice](model, data)
    own = tables.member(tables.STATE_GUIDES, choice)  # which refuses any other name
    return GuessedCodes(model, data, own(model, data))
