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
from pyro_gpode.models.with_guide import ModelAndGuide
from pyro_gpode.randomness import Stream, seeded


def run_nuts(
    fitted: ModelAndGuide,
    data: Sequences,
    count: int,
    warmup: int,
    depth: int,
    seed: int,
    progress: bool,
) -> Sites:
    """One chain over the whole data set in float64, from a draw of the guide."""
    plan = fitted.model.plan
    if plan.solver != "rk4" or plan.segment:
        raise UsageError(
            "NUTS needs one rollout with fixed steps. Fit with --solver rk4, and a guide other "
            "than shooting."
        )
    if isinstance(fitted.model, GPSDE) and (
        not fitted.model.filters or plan.diffusion == "marginal"
    ):
        raise UsageError(
            "NUTS needs an exact likelihood: the ODE, or the conditional SDE with Gaussian noise "
            "on a linear decoder."
        )
    with seeded(seed, Stream.NUTS_START), fitted.scope(), torch.no_grad():
        drawn = pyro.poutine.trace(fitted.guide).get_trace(fitted.model.batch(data))
    names = [*fitted.model.process.event_shapes, *fitted.model.state_sites, *fitted.model.own_sites]
    start = {name: drawn.nodes[name]["value"].double() for name in names}
    model = copy.deepcopy(fitted.model).double().requires_grad_(False)
    kernel = NUTS(
        model,
        max_plate_nesting=1,
        max_tree_depth=depth,
        step_size=0.01,
        init_strategy=init_to_value(values=start),
    )
    model.solver = model.solver.unchecked()
    with seeded(seed, Stream.NUTS), fitted.scope():
        mcmc = MCMC(kernel, num_samples=count, warmup_steps=warmup, disable_progbar=not progress)
        mcmc.run(model.batch(data))
    return {
        name: values.to(fitted.model.process.like) for name, values in mcmc.get_samples().items()
    }
