"""One screen on a result: its data, its model, what was estimated, and how far to trust it."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.analysis import sums
from pyro_gpode.analysis.diagnostics import pareto_k
from pyro_gpode.analysis.equations import residual_shares
from pyro_gpode.analysis.space import Space
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.choice.statements import CONTRADICTED
from pyro_gpode.fitting.choice.tables import BASELINE_WINS
from pyro_gpode.forecasting import summaries
from pyro_gpode.forecasting.scores import Scores
from pyro_gpode.forecasting.verdict import BASELINES
from pyro_gpode.models import GPSDE
from pyro_gpode.models.likelihoods import Gaussian, NegativeBinomial
from pyro_gpode.models.noise_sites import GROWING, PROCESS, STEADY
from pyro_gpode.models.plan import ASKED, LEFT_TO_SVI, SAVED, Plan
from pyro_gpode.runs.answers import answers_of
from pyro_gpode.runs.forecaster import Forecaster
from pyro_gpode.runtime.randomness import Stream, seeded

WIDTH = 100
MOST_LISTED = 6
MOST_PARAMETERS = 10
PARAMETER_DRAWS = 400
SHARE_DRAWS = NOISE_DRAWS = 32
UNFINISHED = "Training has not finished. fit --resume finishes it."
DOUBTFUL_K = 0.7
"""Past this, importance weights are unreliable (Vehtari et al., 2024)."""
MUCH_RESIDUAL = 0.3
"""A GP with this share of a rate is no longer a correction to the physics."""


def description(result: Forecaster) -> dict[str, Any]:
    plan = result.plan
    return {
        "model": plan.model,
        "guide": plan.guide if isinstance(plan.guide, str) else "own",
        "prior": "+".join(term.kernel.name for term in result.model.process.terms) or "none",
        "order": plan.order,
        "states": plan.latent_dim,
    }


@dataclass(frozen=True)
class Summary:
    facts: dict[str, str]
    tables: dict[str, pd.DataFrame]
    cautions: list[str]

    def __str__(self) -> str:
        lines = [_wrapped(f"{title}: {text}") for title, text in self.facts.items()]
        for title, table in self.tables.items():
            text = table.to_string(
                na_rep="", float_format="{:.4g}".format, max_rows=MOST_PARAMETERS
            )
            lines += [f"{title}:", textwrap.indent(text, "  ")]
        return "\n".join(lines + [_wrapped(f"Warning: {text}") for text in self.cautions])


def summary(result: Forecaster, space: Space) -> Summary:
    if result._unfinished:
        return Summary({"Data": result.data.describe()}, {}, [UNFINISHED])
    plan, cautions = result.plan, _cautions(result)
    parts = {"Data": result.data.describe()}
    parts["Model"] = ", ".join(f"{name} {value}" for name, value in description(result).items())
    if plan.reasons["model"] not in (ASKED, SAVED):
        parts["Why"] = plan.reasons["model"]
    if len(members := result.members) > 1:
        parts["Pool"] = (
            f"this model has {members[0][0]:.0%} of the weight in forecasts, and "
            f"{len(members) - 1} other(s) in `members` have the rest"
        )
    if plan.statements:
        parts["Stated"] = _stated(result)
    if not plan.conserved and (found := sums.constant_sums(result.data)):
        parts["Conserved"] = (
            f"{'; '.join(map(sums.written, found))}: constant along each sequence, up to the "
            "noise. --conserved makes that exact"
        )
    parts |= answers_of(result).facts()
    if delays := _delays(result):
        parts["Delays"] = _listed(delays)
    if plan.seasons:
        rows = [f"{period / result.model.scaling.spacing:.4g}" for period in plan.seasons]
        parts["Seasons"] = f"a fixed pattern repeats every {' and every '.join(rows)} rows"
    if angles := _angles(result):
        parts["Angles"] = f"{_listed(angles)}. For a channel that is no angle, give --scale plain"
    parts["Noise"] = _noise(result, space)
    try:
        if plan.physics and result.model.process.terms:
            shares = residual_shares(space, SHARE_DRAWS, 0)
            parts["GP's share"] = _listed([f"{name} {share:.0%}" for name, share in shares.items()])
            if large := [name for name, share in shares.items() if share > MUCH_RESIDUAL]:
                cautions.append(f"The GP carries much of the rate of {', '.join(large)}.")
        scores, seen = result._backtest
        backtest = _backtest_table(scores, seen)
        cautions += scores.shortcomings(seen)
    except (NumericalError, UsageError) as error:
        backtest = {}
        cautions.append(f"There is no backtest. {error}")
    return Summary(parts, _parameter_table(result) | backtest, cautions)


def _stated(result: Forecaster) -> str:
    text, factor = ", ".join(result.plan.statements), result.choice.log_bayes_factor
    if not any(map(result.plan.was_asked, result.plan.statements)):
        return f"nothing; {', '.join(result.plan.per_capita or ())} change per capita, by choice"
    if factor is None:
        return f"{text}; a fit of this kind gives no evidence for or against that"
    return f"{text}; log Bayes factor {factor:.1f} against the same fit without"


def _delays(result: Forecaster) -> list[str]:
    scaling = result.model.scaling
    delays = zip(result.data.labels.inputs, scaling.delay / scaling.spacing, strict=False)
    return [f"{name} acts after {rows:.3g} row(s)" for name, rows in delays if rows]


def _angles(result: Forecaster) -> list[str]:
    return [
        f"{result.data.labels.channels[channel]} is an angle, and wraps from {least + turn:.4g} to "
        f"{least:.4g}"
        for channel, least, turn, _ in result.model.scaling.angles
    ]


def _noise(result: Forecaster, space: Space) -> str:
    model, likelihood = result.model, result.model.likelihood
    scaling = model.scaling
    if not (scaling.noise_shape and isinstance(likelihood, Gaussian | NegativeBinomial)):
        return type(likelihood).__name__
    names = np.array(result._record.modelled.labels.channels)[scaling.keep]
    if isinstance(likelihood, NegativeBinomial):
        noise = np.broadcast_to(likelihood.noise.detach().cpu().numpy(), scaling.modelled)
        title, levels = "beyond Poisson's", [f"{level:.0%}" for level in noise]
    else:
        with seeded(0, Stream.GLOBAL_SITES):
            sites = result._posterior.sites(NOISE_DRAWS)
        noise = likelihood.spread(sites).median(0).values.numpy()[scaling.keep]
        title, levels = (
            "of a measurement",
            [f"{v:.1%}" if scaling.log else f"{v:.3g}" for v in noise],
        )
        if GROWING in sites:
            shares = (sites[GROWING].median(0).values * likelihood.grows).tolist()
            levels = [
                v + f" ({share:.1%} of the level)" * (share > 0)
                for v, share in zip(levels, shares, strict=True)
            ]
    text = f"{title}, " + _listed([f"{k} {level}" for k, level in zip(names, levels, strict=True)])
    if isinstance(model, GPSDE) and model.filters:
        centre = model.process.units.state.to_user(
            model.process.like.new_tensor(space.states.mean(0))
        )
        diffusion = summaries.diffusion(result._posterior, centre.cpu().numpy(), None, None)
        rows = np.sqrt(np.diag(diffusion) * scaling.spacing)
        shocks = [
            f"{k} {v:.3g}"
            for k, v in zip(result.state_names[: space.meaningful], rows, strict=False)
        ]
        text += f"; of the system in one row, {_listed(shocks)}" if shocks else ""
        if model.jumps is not None:
            apart = scaling.unit / scaling.spacing / model.jumps.rate
            text += f"; and a jump about every {apart:.0f} rows"
    return text


def _parameter_table(result: Forecaster) -> dict[str, pd.DataFrame]:
    rows, physics = {}, result.plan.physics
    shown_above = {"noise", STEADY, GROWING, PROCESS} - set(physics.parameters if physics else ())
    for name, draws in summaries.parameters(result._posterior, PARAMETER_DRAWS, 0).items():
        internal = (
            name in shown_above
            or name.startswith("inducing_")
            or name.endswith(("_deviation", "_by_sequence"))
        )
        if not internal and draws[0].size == 1:
            rows[name] = np.percentile(draws, [50, 5, 95])
    if not rows:
        return {}
    table = pd.DataFrame.from_dict(rows, "index", columns=["median", "5%", "95%"])
    return {"Parameters": table}


def _backtest_table(scores: Scores, seen: bool) -> dict[str, pd.DataFrame]:
    rows = {"model": scores.summary} | {
        BASELINES[k]: v for k, v in scores.summary["trivial"].items()
    }
    table = pd.DataFrame.from_dict(rows, "index").filter(["mse", "crps", "coverage90"])
    where = "rows that training saw, which flatters the model" if seen else "held-out rows"
    return {f"Backtest up to {scores.ahead.max()} row(s) ahead, on {where}": table}


def contradictions(choice: Choice, plan: Plan) -> list[str]:
    """A sentence, if the Bayes factor is clearly against the statements."""
    if not (choice.log_bayes_factor or 0) < CONTRADICTED:
        return []
    return [
        f"The data contradicts what was stated ({', '.join(plan.statements)}). Leave one "
        "statement out at a time, to see which."
    ]


def _cautions(result: Forecaster) -> list[str]:
    cautions, model, scores = [], result.model, dict(result.choice.scores)
    baseline = scores.pop("autoregression", np.inf)
    if scores and min(scores.values()) > BASELINE_WINS * baseline:
        cautions.append("An autoregression beat every candidate on the rows kept back.")
    has_failed = len(result.history) and result.history[-10:].isnan().all()
    if has_failed and not model.plan.from_laplace:  # which keeps its start
        cautions.append(UNFINISHED)
    cautions += answers_of(result).cautions()
    if model.plan.reasons["steps"] == LEFT_TO_SVI:
        cautions.append(f"Intervals may be too narrow: {LEFT_TO_SVI}.")
    cautions += contradictions(result.choice, model.plan)
    if limit := result.choice.time_limit:
        cautions.append(
            f"The time limit of {limit:g} s ended the fit early. It is the best so far."
        )
    if result.choice.converged is False:
        cautions.append("The search for the posterior's mode has not converged.")
    if model.plan.physics and (k := pareto_k(result._posterior) or 0) > DOUBTFUL_K:
        cautions.append(
            f"The Pareto k is {k:.2g}, so the parameters' intervals may be too narrow. "
            "nuts() checks them, in minutes."
        )
    if result.choice.rival:
        cautions.append(result.choice.rival)
    if (chains := result._posterior.chains) and (
        caution := chains.caution(model.process.noise_shapes)
    ):
        cautions.append(caution)
    return cautions


def _listed(items: list[str]) -> str:
    return ", ".join(items[:MOST_LISTED]) + (", ..." if len(items) > MOST_LISTED else "")


def _wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
