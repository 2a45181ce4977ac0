"""Subjects whose states have names, and whose equations the user wrote."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.free_values import described
from pyro_gpode.fields.physics import Physics
from pyro_gpode.fields.process import Sites
from pyro_gpode.models.subjects.population import Population, spread_prior
from pyro_gpode.solvers.system import DOSE_GAINS


class Mechanism(Population):
    @property
    def physics(self) -> Physics:
        assert self.process.physics is not None
        return self.process.physics

    def declare(self) -> None:
        physics = self.physics
        self._match_names()
        for name, start in physics.states.items():
            if isinstance(start, Distribution):
                self.priors[f"initial_{name}"] = start
        for name in physics.varying:
            prior = physics.priors[name]
            # A bounded parameter varies on a logarithmic scale, which has no unit.
            unit = described(prior, False).spread if prior.support is constraints.real else 1.0
            spread = spread_prior(torch.as_tensor(unit))
            if isinstance(physics.varying, Mapping):
                spread = physics.varying[name]
                if getattr(getattr(spread, "support", None), "lower_bound", -1) < 0:
                    raise UsageError(f"The spread of {name!r} needs a positive prior.")
            self.vary(name, name, spread)

    def begin(self, sites: Sites, own: Sites, batch: Batch) -> tuple[Tensor, Sites]:
        physics, like, units = self.physics, self.process.like, self.process.units
        parameters = {
            name: own[name] if name in physics.varying else sites[name][:, None]
            for name in physics.priors
        }
        starts = []
        for name, start in physics.states.items():
            if isinstance(start, Distribution):
                starts.append(own[f"initial_{name}"])
            elif callable(start):
                first = self.process.equations.start(
                    start, batch.t[:, 0], batch.u[:, 0], parameters
                )
                starts.append(torch.atleast_2d(first))
            else:
                starts.append(like.new_full((1, 1), float(start)))
        state = units.state.to_model(torch.stack(torch.broadcast_tensors(*starts), -1))
        if doses := self.scaling.doses:
            names = list(physics.states)
            targets = torch.eye(len(names))[[names.index(physics.doses[name]) for name in doses]]
            amounts = torch.tensor(self.scaling.input_scale[-len(doses) :, None])
            parameters[DOSE_GAINS] = (targets * amounts / units.state.scale).to(like)[None, None]
        return state, parameters

    def channels(self, states: Tensor, batch: Batch) -> Tensor:
        physics, channels = self.physics, self.scaling.channels
        if physics.observe is None:
            return states[..., [list(physics.states).index(name) for name in channels]]
        parameters = {
            name: value[..., None] if states.dim() > 3 else value[0, :, None]
            for name, value in (batch.parameters or {}).items()
            if name in physics.priors
        }
        return self.process.equations.observed(states, batch.t, batch.u, parameters, len(channels))

    def _match_names(self) -> None:
        physics, scaling = self.physics, self.scaling
        for name in scaling.channels if physics.observe is None else ():
            if name not in physics.states:
                raise UsageError(
                    f"The channel {name!r} is none of the states: {', '.join(physics.states)}. "
                    "Rename one of them, choose other --columns, or give the physics `observe`."
                )
        for name in sorted(physics.doses.keys() - set(scaling.doses)):
            raise UsageError(
                f"The physics takes doses from {name!r}. Read the data with doses={name!r}."
            )
        for name in sorted(set(scaling.doses) - physics.doses.keys()):
            raise UsageError(
                f"Say which state {name!r} adds to: Physics(doses={{{name!r}: STATE}})."
            )
