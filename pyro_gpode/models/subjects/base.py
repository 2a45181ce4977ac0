"""What differs between sequences that are stretches of one system, and subjects."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.free_values import OwnSite
from pyro_gpode.fields.process import Sites

STATE_SITES = ("position", "velocity")


class Subjects:
    """The usual case, in which there are none: sequences differ in their first state alone.

    `Population` is the other. A model asks its `subjects` for whatever depends on which it has.
    """

    start_at_first_row = False
    have_own_search = False
    """Whether `fitting/populations/` finds the mode, in place of the general Laplace fit."""

    def __init__(self) -> None:
        self.separate: dict[str, OwnSite] = {}
        """The sites in the plate, other than the `state_sites`."""
        self.varies: dict[str, tuple[str | None, str]] = {}
        """For each deviation among them, the sites of its centre and its spread."""

    def state_sites(self, order: int) -> tuple[str, ...]:
        return STATE_SITES[:order]

    def sample(
        self, sites: Sites, batch: Batch, sample_state: Callable[[], Tensor]
    ) -> tuple[Tensor, Batch]:
        """The initial state, and the batch with each sequence's own parameters."""
        return sample_state(), batch

    def require_state_alone(self) -> None:
        """Refuse a `forward` that would leave a subject's other sites out."""

    def around(self, sites: Sites, name: str) -> tuple[Tensor, Tensor]:
        """The centre and spread of one of the `varies`, on its unconstrained scale."""
        raise KeyError(name)

    def by_sequence(self, draws: Sites) -> Sites:
        """What the deviations among these draws stand for, under the names that users see."""
        return {}
