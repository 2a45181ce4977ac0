"""An amortized guide whose states move with the drawn field.

A state that is drawn apart from the field belongs to another path than the one that this field
would fit to the rows, and the ELBO then takes each draw of the field for a bad one.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides.states import Amortized
from pyro_gpode.guides.whitened import WhitenedGuide
from pyro_gpode.models.base import LatentModel
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import run_filter
from pyro_gpode.solvers.moments import Measurement
from pyro_gpode.solvers.sde_steppers import MomentMatching
from pyro_gpode.solvers.smoother import smooth
from pyro_gpode.solvers.system import Diffusion, System

SLIGHT_NOISE = 1e-4
"""Process noise that keeps the smoother's covariances regular."""


class Shifted(Amortized):
    """The encoder's state, plus how far a Kalman smoother's moves between the guide's central field
    and the drawn one. The channels have to be the first coordinates."""

    def __init__(self, model: LatentModel, data: Sequences, field: WhitenedGuide) -> None:
        super().__init__(model, data)
        self.central, self.flatten = field.central, model.process.flatten
        self.field, self.forcing, self.given = model.field, model.forcing, model.likelihood.given
        max_step = model.plan.max_step / model.scaling.unit
        self.stepper = MomentMatching(max_step, model.plan.backend, False, "linearized")

    def sample_under(self, sites: Sites, batch: Batch) -> None:
        loc, scale = self(batch)
        with torch.no_grad():
            rows, central = batch.between(batch.start, batch.last_context_row + 1), self.central()
            central = {name: value.to(loc) for name, value in central.items()}
            drawn, usual = (
                self._smoothed(self.flatten(values), central, loc, rows)
                for values in (sites, central)
            )
            shift = (drawn - usual).nan_to_num(0, 0, 0)
        self.sample_at(loc + (shift if len(shift) > 1 else shift[0]), scale)

    def _smoothed(self, sites: Sites, central: Sites, guess: Tensor, rows: Batch) -> Tensor:
        """`(draw, sequence, state)`, at the first of the rows."""
        field, y = self.field(sites), self.standardized(rows.y)
        variance = self.given(central).information(y, rows.y).reciprocal().expand_as(y)[None]
        matrix, seen = torch.eye(y.shape[-1], guess.shape[-1]).to(y), rows.unobserved().mask
        measurement = Measurement(
            y, seen, rows.context, matrix[None, None, None], 0 * variance, variance
        )
        noise = SLIGHT_NOISE * torch.eye(guess.shape[-1]).to(y)[None]
        system = System(field, Diffusion([], [], y.new_ones(()), noise, True))
        start = Belief(guess[None], torch.ones_like(guess).diag_embed()[None])
        schedule = self.forcing.schedule(rows.t, rows.u)
        return smooth(run_filter(system, start, schedule, measurement, self.stepper))[0][:, :, 0]
