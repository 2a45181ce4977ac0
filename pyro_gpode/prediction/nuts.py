"""NUTS over the sites of a fitted model, with its point estimates held fixed."""

import copy

import pyro
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.process import Sites
from pyro_gpode.models import GPSDE
from pyro_gpode.randomness import seeded
from pyro_gpode.training.pair import Pair


def run_nuts(
    pair: Pair, data: Sequences, count: int, warmup: int, depth: int, seed: int, progress: bool
) -> Sites:
    """One chain over the whole data set in float64, from a draw of the guide."""
    settings = pair.model.settings
    if settings.solver != "rk4" or settings.segment:
        raise UsageError(
            "NUTS needs one rollout with fixed steps. Fit with --solver rk4, and a guide other "
            "than shooting."
        )
    if isinstance(pair.model, GPSDE) and (
        not pair.model.filters or settings.diffusion == "marginal"
    ):
        raise UsageError(
            "NUTS needs an exact likelihood: the ODE, or the conditional SDE with Gaussian noise "
            "on a linear decoder."
        )
    with seeded(seed, 12), pair.scope(), torch.no_grad():
        drawn = pyro.poutine.trace(pair.guide).get_trace(pair.model.batch(data))
    names = [*pair.model.process.event_shapes, *pair.model.state_sites]
    start = {name: drawn.nodes[name]["value"].double() for name in names}
    model = copy.deepcopy(pair.model).double().requires_grad_(False)
    kernel = NUTS(
        model,
        max_plate_nesting=1,
        max_tree_depth=depth,
        step_size=0.01,
        init_strategy=init_to_value(values=start),
    )
    model.solver = model.solver.unchecked()
    with seeded(seed, 13), pyro.validation_enabled(False):
        mcmc = MCMC(kernel, num_samples=count, warmup_steps=warmup, disable_progbar=not progress)
        mcmc.run(model.batch(data))
    return {name: values.to(pair.model.process.like) for name, values in mcmc.get_samples().items()}
