"""Each learned tensor's key in a checkpoint, and the way that it is trained.

The table maps attributes to keys, which are part of the format of run folders. To rename an
attribute, change its name on the left and leave the key. An attribute that is not listed, as in a
user's own part, has its own name as its key and is trained like the part that it is in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from pyro_gpode.fields.process import FieldProcess
from pyro_gpode.fields.signs import Signs
from pyro_gpode.fields.terms import Term
from pyro_gpode.guides import (
    codes,
    encoders,
    guide,
    inducing,
    joint,
    own,
    reading,
    states,
    swapped_codes,
    whitened,
)
from pyro_gpode.models import GPSDE, LatentModel, decoders, likelihoods
from pyro_gpode.models.sde import CorrelatedNoise
from pyro_gpode.models.sketch import Painted, Sketch


@dataclass(frozen=True)
class Role:
    rate: float = 1.0
    """A factor on the learning rate."""
    rotated: bool = False
    """Whether it steps along the principal axes of its gradients."""
    rotated_weights: bool = False
    """Whether the weights of its torch layers do."""


PLAIN = Role()
LOGARITHM = Role(2.0)
"""Logarithms have far to go."""
CORRELATION = Role(0.5)
INDUCING_MEAN = Role(rotated=True)
ENCODER = Role(0.2, rotated_weights=True)
DECODER = Role(0.2)
"""A decoder would overfit with rotated steps."""
FRAME_ENCODER, FRAME_DECODER = Role(0.01), Role(0.04)
"""Both have had a first training, and the field has been fitted to the encoder's codes."""


class Entry(NamedTuple):
    key: str
    role: Role | None = None
    """Without one, that of the part around it."""


_GAUSSIAN = {
    "loc": Entry("loc"),
    "log_scale": Entry("log_scale", LOGARITHM),
    "lower": Entry("lower", CORRELATION),
}
ENTRIES: dict[type, dict[str, Entry]] = {
    LatentModel: {
        "process": Entry("process"),
        "decoder": Entry("decoder", DECODER),
        "likelihood": Entry("likelihood"),
        "last_layer_posterior": Entry("last_layer_posterior"),
    },
    GPSDE: {
        "process_log_noise": Entry("process_log_noise", LOGARITHM),
        "log_time_scale": Entry("log_time_scale", LOGARITHM),
        "correlated_noise": Entry("shocks"),
    },
    CorrelatedNoise: _GAUSSIAN
    | {
        "guess": Entry("guess"),
        "ceiling": Entry("ceiling"),
        "jump_rate": Entry("jump_rate"),
        "jump_root": Entry("jump_root"),
    },
    FieldProcess: {
        "like": Entry("like"),
        "linear_mean": Entry("linear_mean"),
        "learned": Entry("learned"),
        "signs": Entry("signs"),
    },
    Signs: {
        "points": Entry("points"),
        "softness": Entry("softness"),
        "log_odds": Entry("log_odds"),
    },
    Term: {
        "logs": Entry("logs", LOGARITHM),
        "points": Entry("points"),
        "reach": Entry("reach"),
        "is_law": Entry("is_law"),
        "ceiling": Entry("ceiling"),
    },
    likelihoods.Likelihood: {"log_noise": Entry("log_noise", LOGARITHM)},
    likelihoods.Gaussian: {"grows": Entry("grows")},
    likelihoods.Poisson: {"offset": Entry("offset"), "scale": Entry("scale")},
    decoders.LastLayerPosterior: {"root": Entry("root"), "scales": Entry("scales")},
    decoders.Identity: {"matrix": Entry("matrix")},
    decoders.Linear: {"linear": Entry("linear")},
    decoders.MLP: {"hidden": Entry("hidden"), "out": Entry("out"), "skip": Entry("skip")},
    decoders.Conv: {"layers": Entry("layers"), "bias": Entry("bias")},
    Painted: {"network": Entry("network", FRAME_DECODER)},
    reading.SceneReader: {"network": Entry("network", FRAME_ENCODER)},
    codes.FilteredCodes: {"reader": Entry("reader")},
    swapped_codes.GuessedCodes: {"own": Entry("own")},
    Sketch: {"retouch": Entry("retouch")},
    guide.Guide: {
        "field": Entry("field"),
        "states": Entry("states"),
        "own_global": Entry("own_global"),
        "own_per_sequence": Entry("own_per_sequence"),
    },
    guide.FieldGuide: {
        "inducing": Entry("inducing"),
        "couplings": Entry("couplings", CORRELATION),
        "locs": Entry("locs"),
        "log_scales": Entry("log_scales"),
    },
    whitened.Whitened: {
        "centre": Entry("centre"),
        "root": Entry("root"),
        "bends": Entry("bends"),
        "heights": Entry("heights"),
    },
    whitened.WhitenedGuide: _GAUSSIAN | {"inducing": Entry("inducing")},
    whitened.WhitenedAutoguide: {"guide": Entry("guide")},
    guide.WithNoise: {"guide": Entry("guide")},
    inducing.InducingGuide: _GAUSSIAN | {"loc": Entry("loc", INDUCING_MEAN)},
    states.StateGuide: _GAUSSIAN | {"encoder": Entry("encoder", ENCODER)},
    states.PerSequence: {"guess": Entry("guess")},
    own.OwnGuide: _GAUSSIAN,
    joint.JointGuide: {"subjects": Entry("subjects")},
    joint.SharedGuide: _GAUSSIAN | {"centre": Entry("centre"), "root": Entry("root")},
    joint.SubjectsGuide: {
        "centre": Entry("centre"),
        "whitener": Entry("whitener"),
        "factor": Entry("factor"),
        "information_vector": Entry("pull"),
        "coupling": Entry("coupling"),
    },
    encoders.ProjectionEncoder: {
        "projection": Entry("projection"),
        "centre": Entry("centre"),
        "log_bandwidth": Entry("log_bandwidth"),
        "lift": Entry("lift"),
        "rows": Entry("rows"),
        "hidden": Entry("hidden"),
        "out": Entry("out"),
    },
    encoders.ConvEncoder: {"parts": Entry("parts")},
    encoders.FrameReader: {"trunk": Entry("trunk"), "pairs": Entry("pairs"), "out": Entry("out")},
}


class StoredTensor(NamedTuple):
    key: str
    tensor: Tensor
    role: Role


def entries_of(module: nn.Module) -> dict[str, Entry]:
    """Those of its class, and of the classes that it derives from."""
    tables = (ENTRIES.get(kind, {}) for kind in reversed(type(module).__mro__))
    return {name: entry for table in tables for name, entry in table.items()}


def stored_tensors(module: nn.Module, key: str, role: Role = PLAIN) -> Iterator[StoredTensor]:
    """Its parameters and buffers, in torch's order, with their keys under `key`."""
    entries = entries_of(module)
    for name, tensor in (
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    ):
        entry = entries.get(name, Entry(name))
        is_rotated = role.rotated_weights and name == "weight"
        usual = Role(role.rate, rotated=True) if is_rotated else role
        yield StoredTensor(f"{key}.{entry.key}", tensor, entry.role or usual)
    for name, child in module.named_children():
        entry = entries.get(name, Entry(name))
        yield from stored_tensors(child, f"{key}.{entry.key}", entry.role or role)
