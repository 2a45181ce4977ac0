"""The latent GP-ODE."""

from pyro_gpode.fields.process import Sites
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.dynamics import ODE, Dynamics
from pyro_gpode.models.segments import Shooting


class GPODE(LatentModel):
    """`f ~ GP`, `z(t0) ~ N(0, I)`, `dz/dt = f(z, u)`, `y ~ p(y | decoder(position))`."""

    def dynamics(self, sites: Sites) -> Dynamics:
        if self.plan.segment:
            return Shooting(self.field(sites), self.solver, self.plan.segment)
        return ODE(self.field(sites), self.solver)
