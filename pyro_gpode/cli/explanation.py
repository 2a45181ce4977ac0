"""What `explain` says, as text and as one page that holds its own pictures."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_gpode import plots
from pyro_gpode.analysis.equations import written
from pyro_gpode.analysis.summary import summary
from pyro_gpode.cli.showing import showing
from pyro_gpode.data.labels import Labels
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.result import Result

DRAWS, MOST_NAMES = 64, 4
PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}</title>
<style>body { font: 16px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto;
padding: 0 1rem; color: #222; background: white } img { max-width: 100% }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: 600 }
.note { border-left: 3px solid #D55E00; padding: 0 1em }
th, td { text-align: left; vertical-align: top; padding: .2em 1em .2em 0 }
tr { border-bottom: 1px solid #ddd }
</style></head><body><h1>{{ title }}</h1>
{% for part in parts %}<h2>{{ part.title }}</h2>
{% for caption, table in part.tables.items() %}<table><caption>{{ caption }}</caption>
{% if table.shape[1] > 1 %}<tr><td></td>
{% for name in table %}<th>{{ name }}</th>{% endfor %}</tr>{% endif %}
{% for row in table.itertuples() %}<tr><th>{{ row[0] }}</th>
{% for cell in row[1:] %}<td>{{ shown(cell) }}</td>{% endfor %}</tr>{% endfor %}</table>{% endfor %}
{% for note in part.notes %}<p class="note">{{ note }}</p>{% endfor %}
{% if part.figure %}<img alt="{{ part.title }}" src="{{ embedded(part.figure) }}">{% endif %}
{% endfor %}</body></html>"""


@dataclass
class Section:
    title: str
    lines: list[str] = field(default_factory=list)
    """For the console. The page has the `tables` in their place."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    figure: Figure | None = None


def sections(result: Result) -> list[Section]:
    writers: dict[str, Callable[[Result, Section], None]] = {
        "Summary": _summary,
        "Forecast": _forecast,
        "Backtest": _backtest,
        "Equilibria": _equilibria,
        "Equations": _equations,
    }
    parts = [Section(title) for title in writers]
    for section in parts:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                writers[section.title](result, section)
            except (NumericalError, UsageError) as error:
                section.notes.append(str(error))
        section.notes += dict.fromkeys(str(w.message) for w in caught if w.category is UserWarning)
    return parts


def as_text(parts: list[Section]) -> str:
    said = ([f"== {part.title}", *part.lines, *part.notes] for part in parts)
    return "\n\n".join("\n".join(lines) for lines in said if len(lines) > 1)


def as_page(title: str, parts: list[Section]) -> bytes:
    page = jinja2.Template(PAGE, autoescape=True)
    return page.render(title=title, parts=parts, embedded=_embedded, shown=_shown).encode()


def _shown(cell: object) -> str:
    return "" if pd.isna(cell) else f"{cell:.4g}" if isinstance(cell, float) else str(cell)


def _embedded(figure: Figure) -> str:
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # a font may lack a glyph of a name
        figure.savefig(picture, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()


def _summary(result: Result, section: Section) -> None:
    found = summary(result, result._space)
    section.lines.append(str(replace(found, cautions=[])))
    section.tables = {"": pd.Series(found.facts).to_frame()} | found.tables
    section.notes += [f"Warning: {text}" for text in found.cautions]


def _forecast(result: Result, section: Section) -> None:
    shown = showing(result)
    section.figure = plots.forecast(shown.forecast(), shown.trained_span)


def _backtest(result: Result, section: Section) -> None:
    scores = result._backtest[0]
    curves = {"mse_by_horizon": scores.by_horizon()} | scores.intervals_by_horizon()
    section.figure = plots.backtest(scores.summary | curves)


def _equilibria(result: Result, section: Section) -> None:
    table, space = result.equilibria(num_samples=DRAWS), result._space
    names, labels = space.names[: min(space.meaningful or 2, MOST_NAMES)], result.data.labels
    columns = {}
    for number, (_, row) in enumerate(table.iterrows(), 1):
        facts = {
            k: f"{row[f'{k}_mean']:.4g} [{row[f'{k}_q05']:.3g}, {row[f'{k}_q95']:.3g}]"
            for k in names
        }
        facts["found in"] = f"{row.found:.0%} of draws, and stable in {row.stable:.0%} of those"
        if not row.supported:
            facts["caution"] = "no data lies near it, so this is an extrapolation"
        if np.isfinite(row.period):
            facts["small swings"] = f"a period of {_lasting(row.period, labels)}"
        if np.isfinite(row.cycle_period):
            period, low, high = (
                _lasting(row[f"cycle_period{k}"], labels) for k in ("", "_q05", "_q95")
            )
            sizes = ", ".join(f"{k} {row[f'cycle_{k}_amplitude']:.3g}" for k in names)
            facts["limit cycle"] = (
                f"in {row.cycle_found:.0%} of draws; period {period} [{low}, {high}]; "
                f"amplitude {sizes}"
            )
        columns[number] = facts
        section.lines += [f"Equilibrium {number}", *(f"  {k}: {v}" for k, v in facts.items())]
    if columns:
        section.tables["Each column is one, with 90% intervals"] = pd.DataFrame(columns)
    if space.shows_dynamics:
        section.notes += [] if len(table) else ["None was found in or near the data."]
        section.figure = plots.portrait(result, table)


def _equations(result: Result, section: Section) -> None:
    table = result.equations()
    section.lines += written(table)
    if len(table):
        section.tables["The terms of each rate"] = table.set_index(table.columns[0])
    if section.lines and result.data.labels.dates:
        section.notes.append("Rates are per second, since the times are dates.")


def _lasting(length: float, labels: Labels) -> str:
    if not labels.dates:
        return f"{length:.3g}"
    units = {"years": "365.25D", "days": "1D", "hours": "1h", "minutes": "1min"}
    for name, unit in units.items():
        if (count := length / pd.Timedelta(unit).total_seconds()) >= 2:
            return f"{count:.3g} {name}"
    return f"{length:.3g} seconds"
