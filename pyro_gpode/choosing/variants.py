"""The ways of seeing the data that are tried on the linear model."""

from typing import Any

import numpy as np

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.plan import Plan
from pyro_gpode.tables import COUNTS

LIKELIER = 6
"""A difference of AIC or BIC that is strong evidence (Kass and Raftery, 1995)."""

HARMONICS = (2, 4, 6)


def variants(data: Sequences, asked: dict[str, Any], plan: Plan) -> list[dict[str, Any]]:
    """Changes to try in turn, of the options that the user left open."""
    changes: list[dict[str, Any]] = []
    direct = plan.decoder == "identity" and not (plan.log or plan.same_units)
    if "scale" not in asked and direct and plan.likelihood not in COUNTS and np.nanmin(data.y) >= 0:
        changes += [{"scale": "sqrt"}, {"scale": "log"}]
    if may_ramp(data, asked, plan):
        changes.append({"between_rows": "linear"})
    if "harmonics" not in asked and plan.period:
        most = round(plan.period / data.spacing) // 2
        # Harmonics can stand in for states, so the size is searched again.
        changes += [{"harmonics": k, "latent_dim": None} for k in HARMONICS if k <= most]
    return changes


def may_ramp(data: Sequences, asked: dict[str, Any], plan: Plan) -> bool:
    changing = np.nan_to_num(np.diff(data.u, axis=1)).any()
    return "between_rows" not in asked and plan.stride == 1 and bool(changing)
