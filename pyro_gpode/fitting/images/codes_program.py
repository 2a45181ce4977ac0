"""What a user's `forward` adds to the field of images, as the Laplace fit can ask it.

That fit sees the codes and not the pixels. So the same class is built once more, around a table
that holds the codes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyro

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, UsageError
from pyro_gpode.fitting.construction import construct
from pyro_gpode.fitting.images.codes_fit import Coded
from pyro_gpode.fitting.laplace.probing import program_of
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.models import LatentModel
from pyro_gpode.models.own_sites import inspect_edits
from pyro_gpode.models.sketch import CONTENT
from pyro_gpode.runtime.randomness import Stream, seeded


def program_on_codes(model: LatentModel, coded: Coded, data: Sequences) -> Program | None:
    """None if `forward` adds nothing to the field. Sites that only change the pixels are left to
    SVI."""
    inspect_edits(model, data)
    _require_usual_frames(model, data)
    size, zeros = coded.coding.size, np.zeros(coded.coding.size)
    scaling = replace(
        coded.scaling,
        event=[size],
        keep=np.ones(size, bool),
        scale=np.ones(size),
        constants=zeros,
        shift=zeros,
        offset=zeros,
    )
    plan = replace(model.plan, decoder="identity", likelihood="gaussian", effects=0, device="cpu")
    table = Sequences(coded.codes.reshape(*data.t.shape, size), data.t, data.u)
    try:
        with seeded(plan.seed, Stream.MODEL):
            stand_in = construct(plan, scaling, size, type(model))
            inspect_edits(stand_in, table)
            program = program_of(stand_in, table)
    except (RuntimeError, IndexError, LaplaceObstacle) as error:
        raise UsageError(f"This forward cannot be run on the codes alone: {error}") from error
    if program is None or not program.has_rest:
        return None
    if model.has_objects or program.begins or not (program.adds_terms and program.reads_terms):
        raise UsageError("On codes, a forward may only add terms to the field of a single object.")
    return replace(program, emits=False, decoding=(), may_grow=False)


def _require_usual_frames(model: LatentModel, data: Sequences) -> None:
    batch = model.as_tensors(data[:1]).head(2).blind()
    with seeded(0, Stream.FIRST_CALL), pyro.poutine.block(), pyro.get_param_store().scope():
        drawn = pyro.poutine.trace(model.unchecked()).get_trace(batch).nodes
    assert model.coding is not None
    if model.coding.content_size and CONTENT not in drawn:
        raise UsageError("This forward does not draw its frames by `decode`.")
    if model.sequence_sites:
        raise UsageError("This forward has sites of its own for each sequence.")
