"""What the recipes for images propose, given the trials so far."""

from types import SimpleNamespace

import pytest

from pyro_gpode.fitting.choice.images.contest import Trial
from pyro_gpode.fitting.choice.images.recipes import whole_searches
from pyro_gpode.fitting.images.codes_fit import Form


@pytest.mark.parametrize(("without", "searched"), [(0.42, [1, 0]), (0.9, [1])])
def test_an_effect_meets_a_gp_without_it_unless_it_gained_much(without, searched):
    def trial(effects, score):
        fitted = SimpleNamespace(form=Form(effects=effects), coded=None, leaves_something=True)
        return Trial("a scene", fitted, "sde", score=score)

    leader = trial(1, 0.35)
    contest = SimpleNamespace(
        candidates=[trial(0, without), leader], leaders=lambda *_: [leader], best=lambda _: leader
    )
    assert [options["form"].effects for options in whole_searches(contest)] == searched
