"""The GP over vector fields as a Pyro program: the model's global sites."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_gpode.data.units import FieldUnits
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import Affine, DrawnField, Part, spread_over, summed
from pyro_gpode.fields.equations import Equations
from pyro_gpode.fields.growth import without_growth
from pyro_gpode.fields.knowledge import Knowledge, Stated
from pyro_gpode.fields.physics import Physics
from pyro_gpode.fields.priors import median_of, on_device, standard_normal
from pyro_gpode.fields.signs import SITE as SIGNS
from pyro_gpode.fields.signs import Signs
from pyro_gpode.fields.terms import SparseGP, Term, WeightGP
from pyro_gpode.kernels import Dissipative, Kernel
from pyro_gpode.kernels.structured import DAMPING, DAMPING_SPREAD, damped, usual_damping

Sites = dict[str, Tensor]
"""Values of the global sites by name, each `(draw, *event)`."""

Terms = dict[str, tuple[Part, ...]]


def count_draws(sites: Sites) -> int:
    """A site that is the same in all draws may have a first axis of 1."""
    return max(map(len, sites.values()))


class FieldProcess(nn.Module):
    """A sum of GP terms, with known physics as an optional mean."""

    def __init__(
        self,
        kernel: Kernel,
        units: FieldUnits,
        inputs: int,
        num_inducing: int,
        num_features: int,
        physics: Physics | None = None,
        centred: bool = False,
        graded: bool = False,
    ) -> None:
        """`inputs` counts what the field sees besides the state. With no features, fields are
        conditional means instead of draws. If `centred`, the mean has a fixed linear part.
        `graded` goes to each `Term`."""
        super().__init__()
        self.like = nn.Buffer(torch.empty(0), persistent=False)  # follows dtype and device
        states = len(units.state)
        self.units, self.physics, self.num_features = units, physics, num_features
        self.outputs = states // units.order
        self.stated: Stated | None = None
        self.signs: Signs | None = None
        self.other_noise: dict[str, tuple[int, int]] = {}
        """The shapes of further sites of standard noise, such as a decoder's."""
        self.steady_whitener: Tensor | None = None
        """Of the data's states, if each draw of the linear term is to lose its growing modes."""
        self._known: tuple[tuple[Stated, FieldUnits], Knowledge] | None = None
        self.linear_mean: Tensor | None
        shape = states + inputs + 1, self.outputs
        self.register_buffer("linear_mean", torch.zeros(shape) if centred else None)
        self.learned: Tensor | None
        """`(GP output, state)`, if only some of the rates have a GP."""
        self.register_buffer("learned", _learned(physics), persistent=False)
        outputs = self.outputs if self.learned is None else len(self.learned)
        seen: Counter[str] = Counter()
        self.terms: list[Term] = []
        for part in kernel.terms:
            part.check(states, units.order)
            if part.square and outputs < self.outputs:
                raise UsageError(f"The {part.name} prior needs every rate. Leave learn out.")
            seen[part.name] += 1
            name = part.name.replace("-", "_") + (f"_{n}" if (n := seen[part.name]) > 1 else "")
            term = Term(name, part, states + inputs, outputs, num_inducing, num_features, graded)
            self.terms.append(term)
            self.add_module(f"term_{name}", term)
        self.hyperpriors: dict[str, Distribution] = {
            site: prior for term in self.terms for site, prior in term.hyperpriors.items()
        }
        for name, prior in (physics.priors if physics else {}).items():
            if (
                prior.batch_shape
                or prior.event_shape
                or name in ("position", "velocity", "path", "obs")
            ):
                raise UsageError(
                    f"The physics parameter {name!r} needs a scalar prior and a name of its own."
                )
            self.hyperpriors[name] = prior
        if sum(isinstance(term.kernel, Dissipative) for term in self.terms) > 1:
            raise UsageError("A field has one energy. Give the dissipative prior once.")
        if self.is_damped:
            centre = usual_damping(self.outputs).log()
            self.add_site(DAMPING, dist.LogNormal(centre, DAMPING_SPREAD).to_event(1))

    @property
    def knowledge(self) -> Knowledge | None:
        """What is `stated`, in the present units. A mechanism's start changes those."""
        if self.stated is None:
            return None
        source = self.stated, self.units
        if self._known is None or any(map(operator.is_not, self._known[0], source)):
            self._known = source, self.stated.in_units(self.units, self.like.dtype)
        return self._known[1]

    @property
    def is_damped(self) -> bool:
        return any(isinstance(term.kernel, Dissipative) for term in self.terms)

    def keep_terms(self, names: Collection[str]) -> None:
        for term in self.terms:
            if term.name not in names:
                delattr(self, f"term_{term.name}")
        self.terms = [term for term in self.terms if term.name in names]

    def add_site(self, name: str, prior: Distribution) -> None:
        if name in self.hyperpriors:
            raise UsageError(f"The model has a site {name!r} of its own. Rename that parameter.")
        self.hyperpriors[name] = prior

    @property
    def equations(self) -> Equations:
        """Of its physics, which it must have."""
        assert self.physics is not None
        return Equations(self.physics, self.units, self.like.dtype)

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        """The sites that hold the standard noise of the prior draws."""
        of_terms = {
            t.noise_site: t.noise_shape for t in self.terms if t.noise_shape and self.num_features
        }
        return of_terms | self.other_noise

    @property
    def event_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every global site."""
        hyper = {site: tuple(prior.event_shape) for site, prior in self.hyperpriors.items()}
        return hyper | {term.site: term.shape for term in self.terms} | self.noise_shapes

    def sample(self) -> Sites:
        """Sample every global site from the prior."""
        priors = {site: on_device(p, self.like.device) for site, p in self.hyperpriors.items()}
        sites = {site: pyro.sample(site, prior) for site, prior in priors.items()}
        sites |= {
            t.site: pyro.sample(t.site, standard_normal(t.shape, self.like)) for t in self.terms
        }
        draws = self.flatten(sites | self.sample_noise())
        if self.signs is not None and self.signs.softness.isfinite().all():
            leading = (
                value.shape[: -len(self.event_shapes[k]) or None] for k, value in sites.items()
            )
            shape = torch.broadcast_shapes(*leading)
            factor = self.signs.log_factor(self.field(draws))
            pyro.factor(SIGNS, factor.view(shape if shape.numel() == len(factor) else (-1, 1)))
        return draws

    def sample_noise(self) -> Sites:
        """Sample the prior draws' noise. Guides call this too, so it cancels in the ELBO."""
        return {
            s: pyro.sample(s, standard_normal(shape, self.like))
            for s, shape in self.noise_shapes.items()
        }

    def typical(self) -> Sites:
        """A central value of each hyperparameter's prior, as one draw."""
        return self.flatten({site: median_of(prior) for site, prior in self.hyperpriors.items()})

    def flatten(self, sites: Sites) -> Sites:
        """Fold whatever batch axes Pyro put on the global sites into one axis of draws."""
        shapes, like = self.event_shapes, self.like
        return {k: v.reshape(-1, *shapes[k]).to(like) for k, v in sites.items() if k in shapes}

    def at(self, sites: Sites) -> list[SparseGP | WeightGP]:
        return [term.at(sites) for term in self.terms]

    def design(self, sites: Sites, x: Tensor) -> Tensor:
        """`(point * output, weight)`: the rates at `x` that each whitened weight gives, under one
        draw of the hyperparameters. It serves first guesses, and so leaves out any equilibria."""
        gps = self.at(sites)

        def by_weight(points: Tensor) -> Tensor:
            return torch.cat([gp.basis(points[None])[0] for gp in gps], 2).movedim(2, 0)

        is_mapped = self.knowledge is not None and self.learned is None
        rates = (
            self.knowledge.field_map(by_weight, x) if self.knowledge and is_mapped else by_weight(x)
        )
        return rates.flatten(1).T

    def field(self, sites: Sites, gps: list[SparseGP | WeightGP] | None = None) -> DrawnField:
        """The functions that the sites stand for. Pass `at(sites)` as `gps` to share its work."""
        terms = {
            term.name: gp.parts(sites[term.site], sites.get(term.noise_site))
            for term, gp in zip(self.terms, gps or self.at(sites), strict=True)
        }
        if self.steady_whitener is not None:
            terms["linear"] = (without_growth(terms["linear"][0], self.steady_whitener),)
        if self.learned is not None:
            terms = {
                name: tuple(spread_over(part, self.learned) for part in parts)
                for name, parts in terms.items()
            }
        if self.linear_mean is not None:
            terms["linear"] = (*terms.get("linear", ()), Affine(self.linear_mean[None]))
        terms = self._at_rest(terms)
        given = self.knowledge.given_part(self.like) if self.knowledge else None
        if self.is_damped:
            terms = self._damped(terms, sites[DAMPING], given)
        mapped = frozenset(terms if self.knowledge else ())
        if given is not None:
            terms["derivative"] = (given,)
        if self.physics:
            terms["physics"] = (self.equations.part(sites),)
        return DrawnField(
            terms,
            count_draws(sites),
            self.units.order,
            effects=self.like.new_zeros(1, 1, self.units.effects) if self.units.effects else None,
            positive=bool(self.physics and self.physics.positive),
            field_map=self.knowledge.field_map if self.knowledge else None,
            mapped=mapped,
        )

    def _at_rest(self, terms: Terms) -> Terms:
        """Each term is made 0 at the stated equilibria."""
        if self.knowledge is None or (equilibria := self.knowledge.equilibria) is None:
            return terms
        points = equilibria.points[None].to(self.like)
        return {
            name: (*parts, equilibria.correction(summed(parts, points)))
            for name, parts in terms.items()
        }

    def _damped(self, terms: Terms, damping: Tensor, given: Part | None) -> Terms:
        """Rates that are stated belong to the energy too. A law beside it is left as it is."""
        (name,) = (term.name for term in self.terms if isinstance(term.kernel, Dissipative))
        parts, matrix = terms[name] + (() if given is None else (given,)), damped(damping).mT
        return terms | {name: tuple(spread_over(part, matrix) for part in parts)}


def _learned(physics: Physics | None) -> Tensor | None:
    if physics is None or physics.learn is None:
        return None
    return torch.eye(len(physics.states))[[name in physics.learn for name in physics.states]]
