"""The sites that each subject has in the plate, and the global sites that they vary around."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.free_values import described, places_of, shared_sites, size_of
from pyro_gpode.fields.priors import on_device
from pyro_gpode.fields.process import FieldProcess, Sites, count_draws
from pyro_gpode.models.subjects.base import Subjects
from pyro_gpode.solvers.system import EFFECTS

USUAL_SPREAD = 0.3
"""The prior median of a spread between subjects. For a positive parameter it is about 30%."""


class Population(Subjects):
    """A subclass declares its sites and gives `begin` and `channels`.

    A number that varies is `centre + spread * deviation`. The deviation is a standard normal site
    in the plate, the spread is a global site, and the centre is another or 0.
    """

    start_at_first_row = have_own_search = True

    def __init__(self, process: FieldProcess, scaling: Scaling) -> None:
        super().__init__()
        self.process, self.scaling = process, scaling
        self.priors: dict[str, Distribution] = {}
        """Of the sites in the plate."""
        if count := process.units.effects:
            self.vary("effects", None, dist.LogNormal(torch.zeros(count), 0.5).to_event(1))
        self.declare()
        self.shared = shared_sites(process)
        self.separate = {
            name: described(prior, True) for name, prior in sorted(self.priors.items())
        }

    def declare(self) -> None:
        raise NotImplementedError

    def begin(self, sites: Sites, own: Sites, batch: Batch) -> tuple[Tensor, Sites]:
        """The initial state and the parameters, each `(draw or 1, sequence or 1, ...)`.

        They follow from the global sites, and from the values of those in the plate.
        """
        raise NotImplementedError

    def channels(self, states: Tensor, batch: Batch) -> Tensor:
        """From a path in the user's units, and the batch's `parameters`."""
        raise NotImplementedError

    def state_sites(self, order: int) -> tuple[str, ...]:
        return ()

    def require_state_alone(self) -> None:
        raise UsageError(
            "With named states, doses or effects, a sequence has more than a state. Write "
            "`state, batch = self.sample_subject(sites, batch)`."
        )

    def sample(
        self, sites: Sites, batch: Batch, sample_state: Callable[[], Tensor]
    ) -> tuple[Tensor, Batch]:
        own, like = {}, self.process.like
        for name, prior in self.priors.items():
            value = pyro.sample(name, on_device(prior, like.device)).to(like)
            own[name] = value.reshape(-1, len(batch), *prior.event_shape)
        own = self.values(sites, own)
        state, parameters = self.begin(sites, own, batch)
        if self.process.units.effects:
            parameters[EFFECTS] = own["effects"]
        state = state.expand(max(count_draws(sites), len(state)), len(batch), -1)
        return state if len(state) > 1 else state[0], replace(batch, parameters=parameters)

    def by_sequence(self, draws: Sites) -> Sites:
        if not draws.keys() >= self.varies.keys():
            return {}
        own = self.values(draws, {name: draws[name] for name in self.varies})
        return {f"{name}_by_sequence": values for name, values in own.items()}

    def values(self, sites: Sites, own: Sites) -> Sites:
        """The sites in the plate, with what each deviation stands for in its place."""
        values = dict(own)
        for name, (centre, _) in self.varies.items():
            middle, spread = self.around(sites, name)
            value = middle[:, None] + spread[:, None] * values.pop(name)
            value = self.shared[centre].transform(value) if centre else value
            values[name.removesuffix("_deviation")] = value
        return values

    def around(self, sites: Sites, name: str) -> tuple[Tensor, Tensor]:
        centre, spread = self.varies[name]
        if centre is None:
            return torch.zeros_like(sites[spread]), sites[spread]
        return self.shared[centre].transform.inv(sites[centre]), sites[spread]

    def hierarchy(self, sites: Sites) -> tuple[Tensor, Tensor]:
        """`(draw, 1, size)`: the centre and spread of all of a subject's free values."""
        like = next(iter(sites.values()))
        zeros = like.new_zeros(count_draws(sites), 1, size_of(self.separate))
        centres, spreads = zeros.clone(), zeros + 1
        for name, place in places_of(self.separate).items():
            if name in self.varies:
                centre, spread = self.around(sites, name)
                centres[:, 0, place] = centre.reshape(len(zeros), -1)
                spreads[:, 0, place] = spread.reshape(len(zeros), -1)
        return centres, spreads

    def vary(self, name: str, centre: str | None, spread: Distribution) -> None:
        self.process.add_site(f"{name}_spread", spread)
        shape = spread.event_shape
        self.priors[f"{name}_deviation"] = dist.Normal(torch.zeros(shape), 1).to_event(len(shape))
        self.varies[f"{name}_deviation"] = centre, f"{name}_spread"


def spread_prior(scale: Tensor) -> Distribution:
    return dist.LogNormal(scale.log() + math.log(USUAL_SPREAD), 1.0).to_event(scale.dim())
