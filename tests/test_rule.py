"""The rule by which the candidates of a contest are compared."""

from types import SimpleNamespace

import numpy as np
import pytest

from pyro_gpode.choosing import rule
from pyro_gpode.choosing.validation import Validation
from pyro_gpode.data.sequences import Sequences

VALIDATION = Validation.of(Sequences(np.random.default_rng(0).normal(size=(1, 400, 1))), 4, 20)
ORIGINS = len(VALIDATION.origins.context)
SWAY = np.resize([0.3, -0.3], ORIGINS)


def candidate(log_odds, scores, **marks):
    usual = ("is_linear", "looks_right", "is_for_new_ground", "is_trained_on_forecasts")
    by_origin = None if scores is None else np.broadcast_to(scores, ORIGINS)
    crps = np.inf if scores is None else by_origin.mean()
    about = dict.fromkeys(usual, False) | marks
    return SimpleNamespace(log_odds=log_odds, by_origin=by_origin, crps=crps, **about)


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        pytest.param(
            candidate(10, 1.0, looks_right=True),
            candidate(0, 0.95 + SWAY, looks_right=True),
            id="a gain that may be chance does not beat the likelier one",
        ),
        pytest.param(
            candidate(0, 0.8),
            candidate(10, 1.0, looks_right=True),
            id="a gain at every origin does",
        ),
        pytest.param(
            candidate(0, 1.0, is_linear=True),
            candidate(10, 0.99),
            id="a curve that looks wrong loses a tie with a linear model",
        ),
        pytest.param(
            candidate(10, 0.99, looks_right=True),
            candidate(0, 1.0, is_linear=True),
            id="one that looks right wins it by its evidence",
        ),
        pytest.param(
            candidate(-np.inf, 1.0, is_trained_on_forecasts=True),
            candidate(10, 0.99, is_linear=True),
            id="if all look wrong, the one trained on forecasts wins a tie",
        ),
        pytest.param(
            candidate(1, 1.0, is_linear=True),
            candidate(0, 0.95 + SWAY),
            id="a gain that may be chance does not beat a model that is safer and likelier",
        ),
        pytest.param(
            candidate(0, 5.0),
            candidate(10, None, looks_right=True),
            id="paths that blow up lose to any others",
        ),
    ],
)
def test_who_wins(winner, loser):
    assert rule.best([winner, loser], VALIDATION) is winner
    assert rule.best([loser, winner], VALIDATION) is winner


def test_the_evidence_decides_alone_without_rows_kept_back():
    likelier = candidate(10, None)
    assert rule.best([candidate(0, None, is_linear=True), likelier], None) is likelier


def test_forecasts_that_share_their_rows_are_not_taken_for_independent_ones():
    rng = np.random.default_rng(0)
    validation = Validation.of(Sequences(rng.normal(size=(1, 300, 1))), 50, 20)
    first_rows = validation.origins.windows.t[:, 0].astype(int) + validation.origins.context
    rows = first_rows[:, None] + np.arange(validation.horizon)
    by_luck = [validation.confidence(gains[rows].mean(1)) for gains in rng.normal(size=(400, 300))]
    assert np.mean(np.array(by_luck) > rule.SURE) < 0.05
