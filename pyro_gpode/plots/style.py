"""What the figures share."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.observation import Observation
from pyro_gpode.data.outputs import output_file
from pyro_gpode.errors import UsageError

# Okabe and Ito's colours, which stay apart for colour-blind readers.
MODEL, GIVEN, LATER, TRUTH = "#0072B2", "#009E73", "#D55E00", "#222222"


def panels(
    rows: int, columns: int, width: float, height: float, **options: bool | str
) -> tuple[Figure, np.ndarray]:
    """A figure with a grid of axes, each of the given size in inches."""
    figure = Figure(figsize=(width * columns, height * rows + 0.4), dpi=150, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)  # type: ignore[call-overload]
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def literal(text: str) -> str:
    """A user's text, such that Matplotlib does not take it for mathematics."""
    return text.replace("$", r"\$")


def check_format(path: Path, observation: Observation | None = None) -> None:
    """For a figure, or for a forecast of this `observation`, which may also be animated."""
    known = {"png", "pdf", "svg", "jpg", "eps"} & FigureCanvasBase.get_supported_filetypes().keys()
    known |= {suffix[1:] for suffix in (observation.animations if observation else ())}
    if path.suffix[1:].lower() not in known:
        raise UsageError(f"{path} must end in one of {', '.join(sorted(known))}.")


def save(figure: Figure, path: Path, *sources: Labels) -> None:
    """`sources` are the labels of the data that the figure shows."""
    check_format(path)
    with output_file(path, *sources) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=path.suffix[1:].lower())
