"""The Pyro model of images, around a coding and the field that was fitted to its codes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch

from pyro_gpode import kernels
from pyro_gpode.building.codes_fit import Coded, Form
from pyro_gpode.building.construction import construct, device_of
from pyro_gpode.building.laplace_fit import MOST_INDUCING, MOST_INDUCING_VALUES
from pyro_gpode.building.laplace_start import gaussian_of, start_field
from pyro_gpode.building.vector_defaults import MOST_POLYNOMIAL_WEIGHTS
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.fields.contacts import STEPS_PER_CONTACT
from pyro_gpode.inference.codes import WINDOW_ROWS
from pyro_gpode.kernels.of_codes import CodesKernel
from pyro_gpode.laplace.newton import Mode
from pyro_gpode.laplace.noise import LEAST
from pyro_gpode.laplace.wanted import Asked, Wanted
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.base import CONTENT
from pyro_gpode.models.dynamics import forcing_of
from pyro_gpode.models.own_sites import inspect_edits
from pyro_gpode.models.replay import replay
from pyro_gpode.plan import USUAL, Draft, Plan
from pyro_gpode.randomness import Stream, seeded
from pyro_gpode.settings import Settings
from pyro_gpode.video.coding import Motion
from pyro_gpode.video.learned import LearnedCoding

CHOSEN = "it forecast the frames kept back best"

USUAL_CONTEXT, LEAST_WINDOW, LEAST_HORIZON = 5, 32, 16

LEAST_SHOCKS = 4 * LEAST

LEAST_CODE_NOISE = 3e-3
"""A step of SVI moves learned codes by about so much."""

TRIAL_ROWS, FINAL_ROWS = 1200, 5000
"""A field is first fitted to so many rows and without a GP, and the best ones again to so many."""

MOST_STATE_VALUES, MOST_GP_ARGUMENTS = 24_000, 16
"""Rows times states: the fit slows with the square of the states. A GP learns little in more
dimensions than the second."""

SEARCH_ROWS = 600
"""For learned codes, whose field has many more weights than a scene's."""

PROBES = 16

SLIGHT = 0.01
"""A process noise that leaves about 1% of a rate unexplained."""

FIXED = {
    "likelihood": "bernoulli",
    "decoder": "sketch",
    "guide_start": "laplace",
    "start": "slopes",
    "scale": "plain",
    "between_rows": "hold",
    "harmonics": 1,
    "stride": 1,
    "restarts": 1,
    "forecast_share": 0.0,
    "num_features": 128,
}
TRAINING = {"width": 16, "steps": 700, "batch_size": 24, "learning_rate": 0.05, "particles": 1}
RETOUCHING = {"width": 16, "steps": 300, "batch_size": 16, "learning_rate": 0.05, "particles": 1}


@dataclass(frozen=True)
class FittedCodes:
    coded: Coded
    form: Form
    mode: Mode

    @classmethod
    def of(
        cls, coded: Coded, form: Form, settings: Settings, is_final: bool, may_curve: bool = False
    ) -> FittedCodes:
        """Only a final fit gets a GP. On many rows that is slow, and needs `may_curve` too."""
        size = coded.codes.shape[-1] + form.effects
        plan, scene = Draft(settings.otherwise(harmonics=1), ()).filled, coded.coding.scene
        forcing = forcing_of(plan, coded.scaling)
        arguments = form.order * size + coded.u.shape[2] + forcing.clock.size
        polynomial = size * math.comb(arguments + 3, 3) <= MOST_POLYNOMIAL_WEIGHTS
        may_curve |= np.isfinite(coded.codes[..., 0]).sum() <= TRIAL_ROWS or bool(settings.prior)
        sees_something = arguments > (scene.is_phase or scene.is_loop)
        may_curve &= is_final and sees_something and arguments <= MOST_GP_ARGUMENTS
        laws: list[kernels.Kernel] = [kernels.Polynomial() if polynomial else kernels.Linear()]
        if terms := own_terms(settings):
            laws = [term for term in terms if not isinstance(term, kernels.StationaryKernel)]
            may_curve &= len(terms) > len(laws)
        if not (laws or sees_something):
            raise NumericalError("These codes leave a GP alone nothing to see.")
        is_alone = not laws
        least, most = 1, min(MOST_INDUCING, MOST_INDUCING_VALUES // size)
        if settings.num_inducing:
            least = most = settings.num_inducing
        laws += [kernels.Pairwise()] * form.pairwise + [kernels.Periodic()] * scene.is_loop
        *first, gp = (
            Asked(
                kernel.name, kernel, np.ones(size, bool), inducing=(least, most), is_alone=is_alone
            )
            for kernel in (*laws, gp_kernel(settings))
        )
        refines = is_final and not plan.max_step
        if is_alone:
            first, may_curve = [*first, gp], False
        wanted = Wanted(tuple(first), gp if may_curve else None, refines, is_final)
        if isinstance(
            coded.coding, LearnedCoding
        ):  # its solver's error is far below the codes' own
            wanted = replace(wanted, refines_step=False, search_rows=SEARCH_ROWS)
        step = plan.max_step / coded.scaling.unit if plan.max_step else None
        rows = min(FINAL_ROWS if is_final else TRIAL_ROWS, MOST_STATE_VALUES // (form.order * size))
        found = coded.fitted(form, forcing, wanted, rows, step)
        return cls(coded, form, found.mode)

    @property
    def leaves_something(self) -> bool:
        """Whether a GP or an effect would have anything to explain."""
        return bool(self.shocks.max() > SLIGHT)

    @property
    def shocks(self) -> np.ndarray:
        """The process noise of one object: as fitted, or the least that would have shown."""
        mode = self.mode
        found = mode.point.noise.shocks if mode.unseen_shocks is None else mode.unseen_shocks
        return found[: len(found) - self.form.effects].clip(LEAST_SHOCKS)

    def model(
        self, asked: dict[str, Any], settings: Settings, kind: str, shocks: np.ndarray
    ) -> LatentModel:
        """`kind` is `ode` or `sde`. The guide's filter allows for the `shocks` under either."""
        coded, plan, noise = self.coded, self._plan(asked, settings, kind), self.mode.point.noise
        shocks = np.tile(
            np.append(shocks, np.zeros(plan.effects)).clip(LEAST), coded.coding.objects
        )
        contacts = coded.bounces[0] if self.form.bounces and coded.bounces else None
        levels = noise.values[noise.sensors.groups[: coded.codes.shape[-1]]]
        steady = np.tile(np.exp(levels), coded.coding.objects)
        if isinstance(coded.coding, LearnedCoding):
            steady = steady.clip(LEAST_CODE_NOISE)
        motion = Motion(steady, shocks, *coded.states(plan.order), contacts)
        coding = replace(coded.coding, motion=motion)
        subclass = settings.model if isinstance(settings.model, type) else None
        with seeded(plan.seed, Stream.MODEL), torch.no_grad():
            model = construct(plan, coded.scaling, coding.size, subclass, coding)
            start_field(model, self.mode, levels_off=True)
            model.gaussian = gaussian_of(model, self.mode)
            if isinstance(model, GPSDE):
                model.hold_noise(torch.tensor(shocks).diag(), time_scale=LEAST)
        return model.to(device_of(plan.device))

    def _plan(self, asked: dict[str, Any], settings: Settings, kind: str) -> Plan:
        coded, form, point = self.coded, self.form, self.mode.point
        coding, scaling = coded.coding, coded.scaling
        gp = point.prior.gp
        names = [term.asked.name for term in point.prior.terms if not term.asked.is_gp]
        names += [gp_kernel(settings).name] * bool(gp or len(own_terms(settings)) > 1)
        step = point.course.series.max_step
        if form.bounces and coded.bounces:
            step = min(step, coded.bounces[0].duration / STEPS_PER_CONTACT)
        draft = Draft(settings.given(model=kind, prior="+".join(names)), asked)
        draft.reasons = {"model": CHOSEN, "prior": CHOSEN} | draft.reasons
        draft.default("the evidence chose it", num_inducing=gp.basis.size if gp else 1)
        if isinstance(coding, LearnedCoding):
            draft.default("SVI trains both networks and the field's guide", **TRAINING)
        else:
            draft.default("as many as the frames need", content=coding.content_size)
        size = form.order * (coding.size + coding.objects * form.effects)
        draft.default(CHOSEN, effects=form.effects, order=form.order, latent_dim=size)
        draft.default("its error is small beside the noise", max_step=step * scaling.unit)
        draft.default("images are read as codes", **FIXED)
        has_objects = coding.objects > 1 or form.bounces  # whose field runs in torch, and slowly
        is_whole = coded.t.shape[1] <= WINDOW_ROWS and not has_objects
        if is_whole or isinstance(coding, LearnedCoding):
            draft.default("SVI trains it on windows of frames", encoder="conv")
        draft.default("windows know less of the codes than the scene does", encoder="codes")
        draft.default("the scene leaves SVI little to learn", **RETOUCHING)
        draft.default(USUAL, solver="rk4", diffusion="conditional" if kind == "sde" else None)
        cycle = 2 * math.pi * coded.rows_per_radian
        needed = 1 if form.order == 1 and not form.effects else USUAL_CONTEXT
        draft.default("so many frames show the state", context=needed)
        draft.default("about one cycle", horizon=max(LEAST_HORIZON, round(cycle)))
        draft.default("about two cycles", window=max(LEAST_WINDOW, round(2 * cycle)))
        return draft.plan()


@torch.no_grad()
def require_same_program(model: LatentModel, data: Sequences) -> None:
    """The field was fitted to the codes as the usual `forward` solves it. An edit may record or
    score more, but that fit would not hold beside further terms or sites."""
    inspect_edits(model, data)
    batch, coding = model.as_tensors(data[:1]).head(2).blind(), model.coding
    with seeded(0, Stream.FIRST_CALL), pyro.poutine.block(), pyro.get_param_store().scope():
        sites = model.sample_field()
        solved = replay(model.unchecked(), batch, sites).dynamics
        drawn = pyro.poutine.trace(model.unchecked()).get_trace(batch).nodes
        z = torch.randn(1, PROBES, model.plan.latent_dim).to(batch.y)
    u = model.forcing.schedule(batch.t, batch.u).seen[:, 0].expand(PROBES, -1)
    has_content = CONTENT in drawn or not (coding and coding.content_size)
    is_same = solved and torch.allclose(solved.field(z, u), model.field(sites)(z, u), atol=1e-6)
    if model.own_sites or not (has_content and is_same):
        raise UsageError("This forward has terms or sites of its own, or no `sample_subject`.")


def own_terms(settings: Settings) -> list[kernels.Kernel]:
    """Those of the user's prior that act on each object alone. With none, the evidence chooses."""
    terms = kernels.parse(settings.prior or "pairwise").terms
    return [term for term in terms if not isinstance(term, CodesKernel)]


def gp_kernel(settings: Settings) -> kernels.StationaryKernel:
    named = (term for term in own_terms(settings) if isinstance(term, kernels.StationaryKernel))
    return next(named, kernels.RBF())
