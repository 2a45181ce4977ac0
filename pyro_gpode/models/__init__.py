"""The Pyro models, and the parts that they are made of. `base.py` has `forward`.

It imports `solvers`, `fields` and `data`, and knows no guide.
"""

from pyro_gpode.data.batch import Batch
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.dynamics import Dynamics
from pyro_gpode.models.likelihoods import Likelihood
from pyro_gpode.models.ode import GPODE
from pyro_gpode.models.sde import GPSDE

__all__ = ["GPODE", "GPSDE", "Batch", "Dynamics", "LatentModel", "Likelihood"]
