"""The Laplace fit of a field to the codes of images."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.smoothing import speeds_of
from pyro_gpode.errors import NumericalError
from pyro_gpode.fields.contacts import Contacts
from pyro_gpode.fitting.defaults.features import Features
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.laplace import search
from pyro_gpode.fitting.laplace.checks import narrowed
from pyro_gpode.fitting.laplace.noise import Sensors
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.laplace.wanted import Wanted
from pyro_gpode.fitting.starts.laplace_fit import FIRST_STEP, from_slopes
from pyro_gpode.models.images.base import bridged, some_of
from pyro_gpode.models.images.bounces import find_contacts
from pyro_gpode.models.images.coding import Coding
from pyro_gpode.models.images.learned import LearnedCoding
from pyro_gpode.solvers.schedule import Forcing

MOST_FITTED_VARIANCE = 1e-3
"""Frames whose codes are less sure than this are left out of the fit."""

LEAST_STRETCH = 4
"""Rows between two bounces."""

MOST_STATES, MANY_STARTS, LATER_STARTS = 16_000, 20, 0.25
"""With many sequences, their first states, and this share of later ones, stand for a start."""


@dataclass(frozen=True)
class Form:
    """What a field for the codes may do."""

    order: int = 2
    effects: int = 0
    pairwise: bool = False
    bounces: bool = False
    momenta: bool = False
    """Whether, at order 1, each code has a hidden state, which is fitted to its speed."""
    linear_law: bool = False
    """Whether the GP stands beside a linear term, though a polynomial would have room."""

    def outputs(self, codes: int) -> int:
        """How many rates one object's field has."""
        return codes * (1 + self.momenta) + self.effects

    def __str__(self) -> str:
        parts = {
            f"order {self.order}": True,
            f"{self.effects} effect(s)": self.effects,
            "pairwise": self.pairwise,
            "bounces": self.bounces,
            "momenta": self.momenta,
            "a linear law": self.linear_law,
        }
        return ", ".join(name for name, holds in parts.items() if holds)


@dataclass(frozen=True, eq=False)
class Coded:
    """A data set's codes, at times in which they move by about their own spread."""

    coding: Coding
    scaling: Scaling
    codes: np.ndarray
    """`(sequence, time, object, code)`."""
    t: np.ndarray
    u: np.ndarray
    rows_per_radian: float

    @classmethod
    def from_frames(cls, coding: Coding, data: Sequences, scaling: Scaling) -> Coded:
        reading = coding.read(data)
        codes = np.where(reading.misfit_variances < MOST_FITTED_VARIANCE, reading.codes, np.nan)
        if np.isfinite(codes).all(-1).sum() < LEAST_STRETCH:
            raise NumericalError("Too few frames can be read.")
        shown = np.dstack([np.cos(codes), np.sin(codes)]) if coding.scene.is_loop else codes
        rows = _survey(shown, (data.t - scaling.origin) / scaling.spacing).rows_per_radian
        scaling = replace(scaling, unit=scaling.spacing * rows)
        by_object = codes.reshape(*codes.shape[:2], coding.objects, -1)
        return cls(coding, scaling, by_object, scaling.times(data), scaling.inputs(data), rows)

    @cached_property
    def bounces(self) -> tuple[Contacts, np.ndarray] | None:
        """As `find_contacts`, if the codes are places."""
        return find_contacts(self.codes, self.t) if self.coding.scene.like_objects else None

    def fitted(
        self,
        form: Form,
        forcing: Forcing,
        wanted: Wanted,
        rows: int,
        step: float | None,
        program: Program | None,
    ) -> search.Found:
        """To about so many rows. `step` is in the model's units."""
        step = step or 1 / self.rows_per_radian / math.ceil(2 / FIRST_STEP / self.rows_per_radian)
        series = self._series(form, forcing, step).shortened(rows)
        size = self.codes.shape[-1] * (1 + form.momenta)
        survey = _survey(series.y[..., :size], series.t * self.rows_per_radian)
        noise = np.append(survey.noise, np.full(form.effects, survey.noise.mean()))
        are_unlike = isinstance(self.coding, LearnedCoding) or form.momenta
        sensors = Sensors("gaussian", np.arange(len(noise)) * are_unlike)
        guesses = from_slopes(
            replace(survey, noise=noise), sensors, form.order, form.effects, len(noise)
        )
        series = replace(series, places=np.zeros((*series.t.shape, 2), int))
        found = search.fitted(series, [*guesses[: 1 + wanted.refines_step]], wanted, None, program)
        if program and program.others:
            return replace(found, mode=narrowed(found.mode, everything=False))
        return found

    def states(self, order: int) -> tuple[np.ndarray, int]:
        """As `Motion.states` and `Motion.starts`."""
        firsts, others = [], []
        for t, by_object in zip(self.t, self.codes, strict=True):
            for codes in by_object.swapaxes(0, 1):
                speeds = speeds_of(codes, t)
                if (rows := np.isfinite(speeds).all(1)).any():
                    states = np.hstack([codes, speeds][:order])[rows]
                    firsts.append(states[0])
                    others.append(states[1:])
        later = np.concatenate(others)
        later = np.random.default_rng(0).permutation(later[some_of(len(later), MOST_STATES)])
        states = np.vstack([firsts, later]).astype(np.float32)
        if self.coding.scene.is_loop:
            states[:, 0] = np.angle(np.exp(1j * states[:, 0]))
        is_few = len(firsts) < MANY_STARTS
        return states, len(states) if is_few else round((1 + LATER_STARTS) * len(firsts))

    def _series(self, form: Form, forcing: Forcing, step: float) -> Series:
        """Each object is a sequence of its own, with the others' places as inputs. An effect is a
        channel that is never measured."""
        objects, size = self.codes.shape[2:]
        y = self.codes.swapaxes(1, 2).reshape(-1, self.t.shape[1], size)
        y = np.pad(y, [(0, 0), (0, 0), (0, form.effects)], constant_values=np.nan)
        t, u = (part.repeat(objects, 0) for part in (self.t, self.u))
        if form.momenta:  # endless other hidden states would fit alike
            y = np.dstack([y, [speeds_of(*sequence) for sequence in zip(y, t, strict=True)]])
        if form.pairwise:
            filled = np.array([bridged(own.reshape(len(own), -1)) for own in self.codes])
            filled = filled.reshape(self.codes.shape)
            others = np.concatenate([np.roll(filled, k, 2) for k in range(1, objects)], -1)
            u, forcing = others.swapaxes(1, 2).reshape(*t.shape, -1), Forcing(ramps=True)
        is_cut = np.zeros(t.shape, bool)
        if form.bounces and self.bounces:
            is_cut = self.bounces[1].swapaxes(1, 2).reshape(t.shape)
        # At order 2 an effect is a speed that never changes, and nothing reads its position.
        unseen = [*range(size, size + form.effects)] if form.order == 2 else []
        if self.coding.scene.is_phase and not form.effects:  # an effect may say where its 0 lies
            unseen.append(0)
        unseen += [0] * self.coding.scene.is_loop  # the periodic term alone sees it
        neighbours = (objects - 1) * form.pairwise
        unseen += range(form.order * y.shape[2], form.order * y.shape[2] + 2 * neighbours)
        y, t, u = _stretches(y, t, u, is_cut)
        structure = tuple(unseen), form.effects, neighbours, self.coding.scene.is_loop
        return Series(y, t, u, step, forcing, "gaussian", *structure)


def _survey(codes: np.ndarray, t: np.ndarray) -> Survey:
    return Survey.from_features(Features(codes, np.zeros(codes.shape[-1])), t)


def _stretches(
    y: np.ndarray, t: np.ndarray, u: np.ndarray, is_cut: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The runs of rows between those that are cut, from their first value to their last."""
    runs = []
    for sequence, seen in enumerate(np.isfinite(y).any(-1) & ~is_cut):
        rows = np.flatnonzero(seen)
        parts = np.split(rows, np.flatnonzero(np.diff(is_cut[sequence].cumsum()[rows])) + 1)
        least = LEAST_STRETCH if is_cut.any() else 2
        runs += [(sequence, part[0], part[-1]) for part in parts if len(part) >= least]
    if not runs:
        raise NumericalError("No sequence has frames enough that can be read.")
    owner, first, last = np.array(runs).T[..., None]
    steps = first + np.arange((last - first).max() + 1)
    index = owner, np.minimum(steps, last)
    return np.where((steps <= last)[..., None], y[index], np.nan), t[index], u[index]
