"""Defaults for sequences of images."""

from __future__ import annotations

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.fitting.defaults import effort, features
from pyro_gpode.fitting.defaults.base import Defaults, is_mixed
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.models.plan import Plan

SEQUENCES_FOR_CONVOLUTIONS = 16
"""Fewer sequences than this cannot train a convolutional encoder."""

PAPER_POSITIONS, PAPER_VELOCITY_FRAMES = 6, 5
"""The sizes of Auzina et al. (2022)."""


class ImageDefaults(Defaults):
    likelihood = "bernoulli"
    spare_spread, spare_decay = 1.0, 0.0

    def choose_decoder(self, event: tuple[int, ...]) -> None:
        self.draft.default("usual for images", decoder="mlp")

    def features(self, values: np.ndarray) -> features.Features:
        return features.of_images(values, self.positions)

    def choose_state(self, survey: Survey, hidden: int) -> None:
        draft = self.draft
        if survey.features.complete:
            draft.default("a few linear features determine the frames", encoder="projection")
        elif len(self.data) < SEQUENCES_FOR_CONVOLUTIONS:
            draft.default("there are too few sequences for convolutions", encoder="projection")
        else:
            draft.default("linear features do not determine the frames", encoder="conv")
        if draft.settings.encoder == "projection":
            self._choose_order(survey.features.count, hidden)
            self._size_from_features(survey.features.count, hidden, least=2)
        else:
            draft.default("as in the paper", order=1)
            order = draft.filled.order
            frames = 1 if order == 1 else PAPER_VELOCITY_FRAMES
            draft.default("as in the paper", latent_dim=PAPER_POSITIONS * order, context=frames)
        if draft.filled.order == 1 and draft.filled.latent_dim > 1:
            draft.default("its motion repeats without fading", prior="divergence-free+rotation")
        if (
            draft.settings.encoder == "conv"
            and draft.filled.order == 2
            and draft.filled.latent_dim > 2
        ):
            # Beside steady circling, any other acceleration adds up to a drift within a few turns.
            draft.default("its motion repeats without fading", prior="gyroscopic")
        draft.default("the state cannot rotate at this order and size", prior="rbf+linear")
        if draft.settings.model == "sde":
            draft.default("as in the paper", diffusion="marginal")

    def choose_effort(self) -> None:
        if self.draft.settings.model == "sde":
            reason = "each cubature point needs the GP's whole covariance"
            self.draft.default(reason, **effort.SDE_OF_IMAGES.options)
        if self.draft.settings.steps is None and self.draft.settings.encoder == "conv":
            reason = "many sequences steady the gradient"
            self.draft.default(reason, **effort.CONVOLUTIONS.options)
        self.draft.default("usual for images", **effort.IMAGES.options, restarts=1)

    @classmethod
    def starting_values(
        cls, term: kernels.Kernel, terms: tuple[kernels.Kernel, ...], plan: Plan
    ) -> dict[str, float]:
        if plan.encoder != "projection":
            return {"variance": 0.1, "lengthscale": 2.0}
        if is_mixed(terms):
            # The decoder can bend the coordinates until the motion is linear, which extrapolates.
            linear = isinstance(term, kernels.WeightKernel)
            return {"variance": 1.0 if linear else 1e-4, "lengthscale": 3.0}
        return super().starting_values(term, terms, plan)

    @staticmethod
    def spare_coordinates(lift: np.ndarray, plan: Plan) -> np.ndarray:
        """An encoder that learns its own features starts with no use for the linear ones."""
        return np.asarray(~lift.any(0) | (plan.encoder != "projection"))

    def _choose_order(self, visible: int, hidden: int) -> None:
        size = self.draft.settings.latent_dim or 2 * visible
        has_room = size % 2 == 0 and size >= 2 * visible
        if hidden and has_room and not any(term.square for term in self.terms):
            self.draft.default("one frame does not show the motion", order=2)
        self.draft.default("usual for images", order=1)
