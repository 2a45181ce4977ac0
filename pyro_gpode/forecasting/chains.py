"""Draws by MCMC or by resampling, and whether they can be trusted."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from pyro_gpode.fields.process import Sites, count_draws

GOLDEN_SECTION = 0.618

MOST_R_HAT, LEAST_EFFECTIVE_DRAWS = 1.05, 50
"""For the worst of all values. Past these, means and intervals are off by a visible amount."""

LEAST_LENGTH = 4
"""Shorter chains cannot be split and compared."""


@dataclass(frozen=True)
class Chains:
    draws: Sites
    """One chain after another: `(chain * draw, ...)`."""
    divergent: Tensor | None
    """`(chain, draw)`; None for one chain with no such record: resampled draws, and format 1."""
    in_order: bool = False
    pareto_k: float | None = None
    """For resampled draws, that of their weights."""

    @property
    def count(self) -> int:
        return 1 if self.divergent is None else len(self.divergent)

    @property
    def length(self) -> int:
        return count_draws(self.draws) // self.count

    def take(self, first: int, count: int) -> Sites:
        """Draws by their number. Past the end they repeat."""
        total, stride = count_draws(self.draws), 1
        if not self.in_order:
            # A stride near the golden section spreads any run of draws over all the chains.
            strides = itertools.count(int(GOLDEN_SECTION * total))
            stride = next(k for k in strides if math.gcd(k, total) == 1)
        rows = torch.arange(first, first + count) * stride % total
        return {site: values[rows] for site, values in self.draws.items()}

    def ordered(self, length: int) -> Chains:
        """The first `length` draws of each chain, which `take` gives in their own order."""
        draws = {site: self._by_chain(site)[:, :length].flatten(0, 1) for site in self.draws}
        divergent = None if self.divergent is None else self.divergent[:, :length]
        return replace(self, draws=draws, divergent=divergent, in_order=True)

    def diagnostics(self, ignored: Collection[str] = ()) -> dict[str, float]:
        """The largest split R-hat, the least effective sample size, and the divergences."""
        sites = [site for site in self.draws if site not in ignored]
        values = torch.cat(
            [self._by_chain(k).reshape(self.count, self.length, -1) for k in sites], 2
        )
        r_hat, effective = math.inf, 0.0
        if self.length >= LEAST_LENGTH:
            r_hat = float(split_gelman_rubin(values.double()).nan_to_num(math.inf).max())
            sizes = effective_sample_size(values.double()).nan_to_num(0)
            effective = float(sizes.abs().min())  # antithetic draws can make it negative
        divergences = 0 if self.divergent is None else int(self.divergent.sum())
        return {"r_hat": r_hat, "effective_draws": effective, "divergences": divergences}

    def caution(self, ignored: Collection[str]) -> str | None:
        """Why the draws should not be taken for the posterior, if so."""
        if self.pareto_k is not None:
            return None  # they are kept only where their weights can be trusted
        r_hat, effective, divergences = self.diagnostics(ignored).values()
        if r_hat <= MOST_R_HAT and effective >= LEAST_EFFECTIVE_DRAWS and not divergences:
            return None
        return (
            f"The NUTS chains have not mixed: the largest R-hat is {r_hat:.3g}, the least "
            f"effective sample size {effective:.0f}, and {divergences} draw(s) diverged. Do not "
            "rely on their intervals. Raise num_samples, warmup or max_tree_depth."
        )

    def _by_chain(self, site: str) -> Tensor:
        return self.draws[site].unflatten(0, (self.count, self.length))
