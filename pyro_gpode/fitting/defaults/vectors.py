"""Defaults for sequences of vectors."""

from __future__ import annotations

import math

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.terms import SMOOTHNESS
from pyro_gpode.fitting.defaults import effort, features
from pyro_gpode.fitting.defaults.base import Defaults
from pyro_gpode.fitting.defaults.manifold import curved_factors_of, may_unroll
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.kernels.structured import StructuredKernel
from pyro_gpode.models.plan import lengths_in
from pyro_gpode.solvers.grid import Clock

MOST_DIRECT_CHANNELS = 6
"""Up to this many channels are taken to be coordinates of the state."""

MOST_POLYNOMIAL_WEIGHTS = 300
"""With more, the default has a linear term in the polynomial's place."""

CURVED_WIDTH = 128

START_NOISE_RANGE, PROJECTED_NOISE = (0.1, 1), 0.4
"""Noise starts high, so that a poor first field is not punished into a local optimum."""

PASSES_PER_STEP = 4
"""On little data, the windows of one step cover it at most so many times."""

INDUCING_PER_COORDINATE, MOST_INDUCING = 16, 64
"""Kernels that couple their outputs get half as many, since their Gram matrix is larger."""


class VectorDefaults(Defaults):
    likelihood = "gaussian"
    spare_spread, spare_decay = 0.5, 0.5

    def choose_decoder(self, event: tuple[int, ...]) -> None:
        (channels,), positions, physics = event, self.positions, self.draft.settings.physics
        if physics:
            self.draft.default("the physics acts on the channels", decoder="identity")
        elif channels <= min(MOST_DIRECT_CHANNELS, positions or channels):
            self.draft.default("the state has room for every channel", decoder="identity")
        else:
            self.draft.default("there are more channels than states", decoder="linear")
        if self.draft.settings.decoder == "identity" and (positions or channels) < channels:
            remedy = ", since the physics acts on them." if physics else " or --decoder linear."
            raise UsageError(
                f"--decoder identity needs a position for each of the {channels} channels, but "
                f"--latent-dim leaves {positions}. Raise it, or choose fewer --columns{remedy}"
            )

    def features(self, values: np.ndarray) -> features.Features:
        channels = values.shape[-1]
        direct = self.draft.settings.decoder == "identity" or channels <= MOST_DIRECT_CHANNELS
        may_curve = not direct and may_unroll(self.draft.settings)
        if may_curve and (curved := curved_factors_of(values, self.positions)):
            self.draft.default("the decoder has to follow the channels' curves", width=CURVED_WIDTH)
            return curved
        if not direct and self.draft.settings.guide_start == "laplace":
            return features.factors_of(values, self.positions)
        return features.of_vectors(values, self.positions or (channels if direct else None))

    def choose_state(self, survey: Survey, hidden: int) -> None:
        self.draft.default("usual for vectors", encoder="projection", order=1)
        if self.draft.filled.guide_start == "laplace":
            hidden = 0  # the evidence decides on hidden states, through other candidates
        self._size_from_features(survey.features.count, hidden, least=1)
        if self.draft.filled.guide_start == "laplace" and self.draft.settings.physics:
            self.draft.default("a linear term would stand in for the parameters", prior="rbf")
        elif self.draft.filled.guide_start == "laplace":
            prior = "polynomial+rbf" if self._has_room_for_monomials(survey) else "linear+rbf"
            self.draft.default("the evidence keeps the terms that it wants", prior=prior)
        self.draft.default("its linear part goes on beyond the data", prior="rbf+linear")
        if self.draft.settings.model == "sde":
            reason = "it keeps uncertainty about the drift apart from noise in the system"
            self.draft.default(reason, diffusion="conditional")

    @staticmethod
    def first_emission(survey: Survey) -> tuple[np.ndarray, np.ndarray]:
        found, channels = survey.features, len(survey.features.centre)
        if found.loadings is None:
            loadings, noise = np.eye(channels), survey.noise.clip(*START_NOISE_RANGE)
        else:
            loadings, noise = found.loadings, np.full(channels, PROJECTED_NOISE)
        return loadings, noise if found.noise is None else found.noise

    def _has_room_for_monomials(self, survey: Survey) -> bool:
        plan = self.draft.filled
        clock = Clock(1.0 if plan.time_input else None, lengths_in(plan.period), plan.harmonics)
        arguments = plan.latent_dim + self.data.u.shape[2] + clock.size + (plan.effects or 0)
        rates = survey.features.count if plan.start == "linear" else plan.latent_dim // plan.order
        is_small = rates * math.comb(arguments + 3, 3) <= MOST_POLYNOMIAL_WEIGHTS
        return plan.start != "linear-only" and (is_small or bool(plan.effects))

    def step_limit(self, survey: Survey) -> float:
        limit = super().step_limit(survey)
        if self.draft.settings.model != "sde":
            return limit
        # One step a row would overstate the drift of a rough path.
        return min(limit, 1 if survey.has_momentum else 0.5)

    def choose_times(self, survey: Survey, spacing: float) -> None:
        if self.draft.settings.model == "sde":
            self.draft.default("process noise shows from one row to the next", stride=1)
            if not survey.has_momentum:
                reason = "a rough path's drift is far faster than its smoothed motion"
                self.draft.default(reason, variance=np.clip(survey.rows_per_radian**2 / 2, 1, 100))
        super().choose_times(survey, spacing)

    def choose_effort(self) -> None:
        draft, settings = self.draft, self.draft.settings
        if settings.model == "sde":
            draft.default("usual for the SDE", **effort.SDE_OF_VECTORS.options)
        coupled = any(isinstance(term, StructuredKernel) for term in self.terms)
        coordinates = draft.filled.latent_dim + self.data.u.shape[2]
        most = MOST_INDUCING // 2 if coupled else MOST_INDUCING
        if settings.physics and settings.guide_start == "laplace":
            draft.default(
                "each inducing value costs a rollout at the start",
                num_inducing=effort.POPULATION.num_inducing,
            )
        reason = f"the field has {coordinates} argument(s)"
        draft.default(reason, num_inducing=min(INDUCING_PER_COORDINATE * coordinates, most))
        if settings.physics is not None and settings.solver == "auto":
            draft.default(
                "each feature adds to the graph that is solved",
                num_features=effort.POPULATION.num_features,
            )
        if not self._compiles():
            draft.default(
                "this field is not compiled, so its steps are slow", **effort.NOT_COMPILED.options
            )
        elif settings.model == "ode":
            passes = PASSES_PER_STEP * self.data.observed.sum() / draft.settings.window
            batch_size = int(np.clip(round(passes), 4, 16))
            draft.default("more windows would repeat the same rows", batch_size=batch_size)
        draft.default("usual for vectors", **effort.VECTORS.options, restarts=1)

    def _compiles(self) -> bool:
        settings = self.draft.settings
        fused = (
            type(term) in SMOOTHNESS
            or isinstance(term, StructuredKernel | kernels.WeightKernel | kernels.Polynomial)
            for term in self.terms
        )
        is_fixed = settings.physics is None and settings.solver == "rk4"
        return all(fused) and (is_fixed or settings.solver == "auto")
