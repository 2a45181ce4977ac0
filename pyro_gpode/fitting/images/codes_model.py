"""The Pyro model of images, around a coding and the field that was fitted to its codes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pyro_gpode import kernels
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.contacts import STEPS_PER_CONTACT
from pyro_gpode.fitting.construction import construct, device_of
from pyro_gpode.fitting.defaults import effort
from pyro_gpode.fitting.defaults.refusals import own_terms
from pyro_gpode.fitting.images.codes_fit import Coded, Form
from pyro_gpode.fitting.images.codes_prior import wanted_for
from pyro_gpode.fitting.laplace.bases import inducing_of
from pyro_gpode.fitting.laplace.newton import Mode
from pyro_gpode.fitting.laplace.noise import LEAST
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.fitting.starts.laplace_start import gaussian_of, start_field, take_estimates
from pyro_gpode.forecasting.contexts.codes import WINDOW_ROWS
from pyro_gpode.kernels.base import Sum
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.dynamics import forcing_of
from pyro_gpode.models.images.coding import Motion
from pyro_gpode.models.images.learned import LearnedCoding
from pyro_gpode.models.own_sites import inspect_edits
from pyro_gpode.models.plan import USUAL, Draft, Plan
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.settings import Settings

CHOSEN = "it forecast the frames kept back best"

USUAL_CONTEXT, LEAST_WINDOW, LEAST_HORIZON = 5, 32, 16

SEGMENT = 5

LEAST_PROCESS_NOISE = 4 * LEAST

LEAST_CODE_NOISE = 3e-3
"""A step of SVI moves learned codes by about so much."""

TRIAL_ROWS, FINAL_ROWS = 1200, 5000
"""A field is first fitted to so many rows and without a GP, and the best ones again to so many."""

MOST_STATE_VALUES = 24_000
"""Rows times states. The fit slows with the square of the states."""

SEARCH_ROWS = 600
"""For more codes than a place has. Their field has many weights, and its search is slow."""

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


@dataclass(frozen=True)
class FittedCodes:
    coded: Coded
    form: Form
    mode: Mode
    never_grows: bool = False

    @classmethod
    def searched(
        cls,
        coded: Coded,
        form: Form,
        settings: Settings,
        is_final: bool,
        may_curve: bool = False,
        program: Program | None = None,
    ) -> FittedCodes:
        """Only a final fit gets a GP beside a law. On many rows that is slow, and needs `may_curve`
        too."""
        plan = Draft(settings.otherwise(harmonics=1), ()).filled
        forcing = forcing_of(plan, coded.scaling)
        inputs = coded.u.shape[2] + forcing.clock.size
        may_curve |= np.isfinite(coded.codes[..., 0]).sum() <= TRIAL_ROWS or bool(settings.prior)
        wanted = wanted_for(coded, form, settings, inputs, is_final, may_curve)
        if isinstance(coded.coding, LearnedCoding):
            # The solver's error is far below that of such codes.
            wanted = replace(wanted, refines_step=False)
        if isinstance(coded.coding, LearnedCoding) or coded.codes.shape[-1] > 2:
            wanted = replace(wanted, search_rows=SEARCH_ROWS, needs_all_rows=False)
        step = plan.max_step / coded.scaling.unit if plan.max_step else None
        states = form.order * form.outputs(coded.codes.shape[-1])
        rows = min(FINAL_ROWS if is_final else TRIAL_ROWS, MOST_STATE_VALUES // states)
        return cls(coded, form, coded.fitted(form, forcing, wanted, rows, step, program).mode)

    @property
    def leaves_something(self) -> bool:
        """Whether a GP or an effect would have anything to explain."""
        return bool(self.process_noise.max() > SLIGHT)

    @property
    def process_noise(self) -> np.ndarray:
        """The process noise of one object: as fitted, or the least that would have shown."""
        mode = self.mode
        found = (
            mode.point.noise.process_noise
            if mode.unseen_process_noise is None
            else mode.unseen_process_noise
        )
        return found[: len(found) - self.form.effects].clip(LEAST_PROCESS_NOISE)

    def model(
        self,
        asked: dict[str, Any],
        settings: Settings,
        kind: str,
        process_noise: np.ndarray,
        data: Sequences,
    ) -> LatentModel:
        """`kind` is `ode` or `sde`. The guide's filter allows for `process_noise` in either."""
        coded, plan, noise = self.coded, self._plan(asked, settings, kind), self.mode.point.noise
        process_noise = np.tile(
            np.append(process_noise, np.zeros(plan.effects)).clip(LEAST), coded.coding.objects
        )
        contacts = coded.bounces[0] if self.form.bounces and coded.bounces else None
        levels = noise.values[noise.sensors.groups[: coded.codes.shape[-1]]]
        steady = np.tile(np.exp(levels), coded.coding.objects)
        if isinstance(coded.coding, LearnedCoding):
            steady = steady.clip(LEAST_CODE_NOISE)
        states, starts = coded.states(plan.order + self.form.momenta)
        motion = Motion(steady, process_noise, states, starts, contacts, self.never_grows)
        coding = replace(coded.coding, motion=motion)
        subclass = settings.model if isinstance(settings.model, type) else None
        with seeded(plan.seed, Stream.MODEL), torch.no_grad():
            model = construct(plan, coded.scaling, coding.size, subclass, coding)
            inspect_edits(model, data)
            start_field(model, self.mode, levels_off=True)
            take_estimates(model, self.mode.point)
            model.gaussian = gaussian_of(model, self.mode)
            if isinstance(model, GPSDE):
                model.hold_noise(torch.tensor(process_noise).diag(), time_scale=LEAST)
        return model.to(device_of(plan.device))

    def _plan(self, asked: dict[str, Any], settings: Settings, kind: str) -> Plan:
        coded, form, point = self.coded, self.form, self.mode.point
        coding, scaling = coded.coding, coded.scaling
        fitted = [term.asked.kernel for term in point.prior.terms]
        points = [inducing_of(term.basis)[0] for term in point.prior.terms if term.asked.is_gp]
        prior = Sum(parts=(*fitted, *(term for term in own_terms(settings) if term not in fitted)))
        step = point.timeline.series.max_step
        if form.bounces and coded.bounces:
            step = min(step, coded.bounces[0].duration / STEPS_PER_CONTACT)
        names = "+".join(term.name for term in prior.terms)
        is_own = isinstance(settings.prior, kernels.Kernel)
        draft = Draft(settings.given(model=kind, prior=prior if is_own else names), asked)
        draft.reasons = {"model": CHOSEN, "prior": CHOSEN} | draft.reasons
        draft.default("the evidence chose it", num_inducing=max(map(len, points), default=1))
        if isinstance(coding, LearnedCoding):
            draft.default(
                "SVI trains both networks and the field's guide", **effort.LEARNED_CODES.options
            )
        else:
            draft.default("as many as the frames need", content=coding.content_size)
        size = form.order * coding.objects * form.outputs(coded.codes.shape[-1])
        draft.default(CHOSEN, effects=form.effects, order=form.order, latent_dim=size)
        draft.default("its error is small beside the noise", max_step=step * scaling.unit)
        draft.default("images are read as codes", **FIXED)
        has_objects = coding.objects > 1 or form.bounces  # whose field runs in torch, and slowly
        is_whole = coded.t.shape[1] <= WINDOW_ROWS and not has_objects
        if is_whole or isinstance(coding, LearnedCoding):
            draft.default("SVI trains it on windows of frames", encoder="conv")
        draft.default("windows know less of the codes than the scene does", encoder="codes")
        draft.default("the scene leaves SVI little to learn", **effort.RETOUCHING.options)
        draft.default(USUAL, solver="rk4", diffusion="conditional" if kind == "sde" else None)
        cycle = 2 * math.pi * coded.rows_per_radian
        needed = 1 if size == coding.size else USUAL_CONTEXT
        draft.default("so many frames show the state", context=needed)
        draft.default("about one cycle", horizon=max(LEAST_HORIZON, round(cycle)))
        draft.default("about two cycles", window=max(LEAST_WINDOW, round(2 * cycle)))
        if settings.guide == "shooting":
            draft.default("a window then holds several segments", segment=SEGMENT)
        return draft.plan()
