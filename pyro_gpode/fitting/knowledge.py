"""Turn the user's statements into places in the state, and refuse those that cannot all hold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pyro_gpode import kernels
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.units import Logarithm
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.fields.knowledge import Stated
from pyro_gpode.fields.process import FieldProcess
from pyro_gpode.fields.signs import Sign, Signs
from pyro_gpode.kernels.structured import StructuredKernel
from pyro_gpode.models.plan import Plan
from pyro_gpode.settings import flag
from pyro_gpode.tables import COUNTS

Array = np.ndarray

MOST_IMAGES = 16
"""Of a state under all symmetries together. Each costs one more evaluation of the field."""

PHYSICS_POINTS, PHYSICS_TOLERANCE = 16, 1e-4
"""Physics is tried at so many states, and may miss a statement by this share of its rates."""


@dataclass(frozen=True)
class Names:
    """Of the field's arguments."""

    states: list[str]
    """The first coordinates. Any others are hidden."""
    inputs: list[str]
    constant: list[str]
    """Channels that never change, and so are no coordinates."""
    size: int
    """Of the state."""

    @classmethod
    def from_plan(cls, plan: Plan, scaling: Scaling) -> Names:
        inputs, channels = scaling.input_names[scaling.held], np.array(scaling.channels)
        if plan.physics and plan.physics.states:
            return cls(list(plan.physics.states), inputs, [], plan.latent_dim)
        states, constant = channels[scaling.keep].tolist(), channels[~scaling.keep].tolist()
        return cls(states, inputs, constant, plan.latent_dim)

    def place(self, option: str, name: str, takes_inputs: bool = False) -> int:
        if name in self.states:
            return self.states.index(name)
        if takes_inputs and name in self.inputs:
            return self.size + self.inputs.index(name)
        if name in self.constant:
            raise UsageError(f"{flag(option)} names {name}, which never changes. Leave it out.")
        known = ", ".join(self.states + self.inputs * takes_inputs)
        hint = " For a speed that is not measured, give --order 2." * (option == "derivative")
        raise UsageError(f"{flag(option)} names {name!r}, but it can take only: {known}.{hint}")

    def vector(self, option: str, values: dict[str, Any], usual: float, size: int) -> Array:
        """With these values by name, of the state or, if `size` has room, of the inputs too."""
        vector = np.full(size, usual, float)
        for name, value in values.items():
            if name not in self.constant:
                vector[self.place(option, name, size > self.size)] = value
        return vector


def give_knowledge(process: FieldProcess, plan: Plan, scaling: Scaling, arguments: int) -> None:
    """The field has so many `arguments`: the state, the inputs and the clock."""
    if not plan.statements:
        return
    names, logarithm = Names.from_plan(plan, scaling), _logarithm(plan, scaling)
    if plan.signs:
        stated = [
            Sign(names.place("signs", rate), names.place("signs", name, True), sign)
            for rate, own in plan.signs.items()
            for name, sign in own.items()
        ]
        units = replace(process.units.state, curve=logarithm or process.units.state.curve)
        process.signs = Signs(stated, units, len(names.states), plan.order, arguments)
    if plan.statements.keys() != {"signs"}:
        process.stated = _stated(plan, scaling, names, arguments)
        _refuse_contradictions(process, plan, names)
        if plan.physics:
            process.stated = _beside_physics(process, names)
    if plan.signs:
        _refuse_impossible_signs(process, names)


def on_their_zeros(scaling: Scaling, plan: Plan) -> Scaling:
    """With each channel and input that a symmetry flips centred on 0, so that the model's own
    coordinates only change their sign. Per-capita channels are marked as absorbing."""
    channels = np.array(scaling.channels)[scaling.keep]
    scaling = replace(scaling, absorbing=np.isin(channels, list(plan.per_capita or ())).tolist())
    flipped = {name for one in plan.symmetry or () for name, sign in one.items() if sign < 0}
    if not flipped:
        return scaling

    def centred(names: Any, offset: Array, scale: Array) -> tuple[Array, Array]:
        is_flipped = np.isin(names, list(flipped))
        return np.where(is_flipped, 0, offset), np.hypot(offset * is_flipped, scale)

    offset, scale = centred(channels, scaling.offset, scaling.scale)
    inputs = centred(scaling.input_names, scaling.input_offset, scaling.input_scale)
    return replace(
        scaling, offset=offset, scale=scale, input_offset=inputs[0], input_scale=inputs[1]
    )


def _logarithm(plan: Plan, scaling: Scaling) -> Logarithm | None:
    if not scaling.log or scaling.state_scale:
        return None
    return Logarithm(torch.tensor(scaling.shift * (plan.likelihood not in COUNTS)))


def _stated(plan: Plan, scaling: Scaling, names: Names, arguments: int) -> Stated:
    size, outputs = names.size, names.size // plan.order
    per_capita = names.vector("per_capita", dict.fromkeys(plan.per_capita or (), 1), 0, size)
    derivatives = np.zeros((outputs, outputs))
    for name, rate in (plan.derivative or {}).items():
        derivatives[names.place("derivative", rate), names.place("derivative", name)] = 1
    sums = np.zeros((0, outputs))
    for weights in plan.conserved or ():
        more = np.vstack([sums, names.vector("conserved", weights, 0, size)])
        sums = more if np.linalg.matrix_rank(more) > len(sums) else sums  # else it follows already
    least = np.full(outputs, -np.inf)
    if (positive := scaling.positive) is not None and not scaling.state_scale:
        applies = (positive.knees > 0) & (per_capita[: len(positive.knees)] > 0)
        least[np.flatnonzero(applies)] = (positive.knees / 2 * positive.has_zeros)[applies]
    flips = _all_flips(plan, names, arguments)
    terms = kernels.parse(plan.prior).terms
    return Stated(
        torch.tensor(flips),
        torch.tensor(per_capita[:outputs] > 0),
        torch.tensor(derivatives.any(0)),
        torch.tensor(derivatives),
        torch.tensor(sums),
        torch.tensor(least),
        torch.tensor(_all_equilibria(plan, names, flips)),
        next((term for term in terms if isinstance(term, StructuredKernel)), None),
        _logarithm(plan, scaling),
    )


def _all_flips(plan: Plan, names: Names, arguments: int) -> Array:
    """The stated symmetries and all their products."""
    flips, visible = np.ones((1, arguments)), len(names.states)
    for signs in plan.symmetry or ():
        flip = names.vector("symmetry", signs, 1, arguments)
        # A hidden coordinate begins as the slope of a channel, and so changes sign with that.
        positions = flip[np.arange(names.size // plan.order) % visible]
        flip[: names.size] = np.tile(positions, plan.order)
        if not (flips == flip).all(1).any():
            flips = np.vstack([flips, flips * flip])
        check_size(len(flips), "The number of mirror images", "State fewer.", MOST_IMAGES)
    return flips


def _all_equilibria(plan: Plan, names: Names, flips: Array) -> Array:
    """The stated ones and their mirror images."""
    found: list[Array] = []
    for values in plan.equilibrium or ():
        point = names.vector("equilibrium", values, np.nan, flips.shape[1])
        if flips.shape[1] > names.size + len(names.inputs):
            raise UsageError("A field that changes with time has no --equilibrium. Leave one out.")
        if missing := [name for name in names.states + names.inputs if name not in values]:
            raise UsageError(f"--equilibrium needs a value for {', '.join(missing)} too.")
        for image in flips * point:
            if not any(np.array_equal(image, other, equal_nan=True) for other in found):
                found.append(image)
    return np.reshape(found, (len(found), flips.shape[1]))


def _refuse_contradictions(process: FieldProcess, plan: Plan, names: Names) -> None:
    stated, knowledge = process.stated, process.knowledge
    assert stated is not None and knowledge is not None
    flips, sums = knowledge.field_map.output_flips.numpy(), stated.sums.numpy()
    is_given = stated.is_given.numpy()
    for rate, place in stated.derivatives.nonzero().tolist():
        fact = f"--derivative says that the rate of {names.states[place]} is {names.states[rate]}"
        if stated.per_capita[place] and rate != place:
            raise UsageError(
                f"{fact}, so it is no multiple of its own level, as --per-capita says."
            )
        if (flips[:, rate] != flips[:, place]).any():
            raise UsageError(f"{fact}, so a --symmetry has to flip both or neither.")
        if stated.equilibria[:, rate].any():
            raise UsageError(f"{fact}, so that has to be 0 at an --equilibrium.")
    if len(sums) and np.linalg.matrix_rank(sums[:, ~is_given]) < len(sums):
        raise UsageError(
            "--derivative gives every rate of a --conserved sum, which so would change."
        )
    if len(sums) >= len(names.states):
        raise UsageError("The --conserved sums leave nothing that could change.")
    if len(sums) and np.linalg.matrix_rank(np.vstack(sums * flips[:, None])) > len(sums):
        raise UsageError(
            "Under this --symmetry, the mirror image of a --conserved sum would be conserved too. "
            "State that as well, or check the signs."
        )
    if stated.logarithm is not None and (flips[:, : len(names.states)] < 0).any():
        raise UsageError(
            "Counts and channels under --log cannot be negative, so have no --symmetry."
        )
    if isinstance(stated.kernel, kernels.Hamiltonian):
        positions, momenta = np.hsplit(flips, 2)
        if (positions != momenta).any():
            raise UsageError(
                f"Under the {stated.kernel.name} prior, a --symmetry has to flip each position "
                "together with its momentum."
            )
    if knowledge.equilibria is not None:
        if not knowledge.equilibria.points.isfinite().all():
            raise UsageError("This --equilibrium has no logarithm. Leave --log out.")
        if process.is_damped and not knowledge.equilibria.binds.all():
            raise UsageError("The dissipative prior takes no --equilibrium at a per-capita 0.")
        knowledge.equilibria.check()


def _refuse_impossible_signs(process: FieldProcess, names: Names) -> None:
    assert process.signs is not None
    if (stated := process.stated) is None:
        return
    for rate, argument, sign in process.signs.stated:
        what = f"the rate of {names.states[rate]}"
        if (stated.flips[:, rate] != stated.flips[:, argument]).any():
            raise UsageError(f"--symmetry turns this slope of {what} round, so it has no --signs.")
        is_own = argument < len(stated.is_given) and stated.derivatives[argument, rate]
        if stated.is_given[rate] and not (is_own and sign > 0):
            raise UsageError(f"--derivative gives {what}, which does not have these --signs.")


@torch.no_grad()
def _beside_physics(process: FieldProcess, names: Names) -> Stated:
    """The user's equations run as they are, so they have to obey the statements by themselves."""
    stated, knowledge = process.stated, process.knowledge
    assert stated is not None and knowledge is not None
    field_map, known = knowledge.field_map, process.equations.part(process.typical())
    generator, outputs = torch.Generator().manual_seed(0), field_map.outputs
    x = 0.2 + torch.rand(PHYSICS_POINTS, stated.flips.shape[1], generator=generator).double()

    def rates(points: torch.Tensor) -> torch.Tensor:
        return known(points[None].to(process.like))[0].double()

    usual = rates(x).nan_to_num(0, 0, 0)

    def is_zero(values: torch.Tensor) -> torch.Tensor:
        return ~(values.abs() > PHYSICS_TOLERANCE * usual.abs().max()).any(0)

    is_silent, given = is_zero(usual), field_map.given_rates(x)
    absent = x[:, None].repeat(1, outputs, 1)
    absent[:, :, :outputs].diagonal(0, 1, 2).copy_(field_map.zeros)
    at_zero = rates(absent.flatten(0, 1)).unflatten(0, (-1, outputs)).diagonal(0, 1, 2)
    mirrored = [flip[:outputs] * rates(flip * x) - usual for flip in stated.flips]
    holds = {
        "derivative": (is_silent | is_zero(usual - given))[stated.is_given],
        "per_capita": is_zero(at_zero)[stated.per_capita & field_map.zeros.isfinite()],
        "conserved": is_zero(usual - field_map.conserving(x[:, :outputs], usual)),
        "symmetry": is_zero(torch.cat(mirrored)),
    }
    if knowledge.equilibria is not None:
        holds["equilibrium"] = is_zero(rates(knowledge.equilibria.points))
    for option in (option for option, where in holds.items() if not where.all()):
        raise UsageError(
            f"The physics does not obey {flag(option)}, and it is never changed. Mend the "
            f"equations of {', '.join(names.states)}, or leave {flag(option)} out."
        )
    return replace(stated, derivatives=stated.derivatives * is_silent)
