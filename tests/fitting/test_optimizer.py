import copy

import torch

from pyro_gpode.fitting.svi.optimizer import GuardedAdam
from pyro_gpode.guides.tensors import INDUCING_MEAN, PLAIN


def narrow_valley():
    """A least-squares loss whose curvatures span 10,000 to 1, in a random basis."""
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(12, 12, generator=generator)).Q
    design, best = (
        torch.logspace(0, 2, 12)[:, None] * basis,
        torch.randn(12, 2, generator=generator),
    )
    return (lambda value: (design @ (value - best)).square().sum()), best


def descend(optimizer, value, loss, steps, total):
    for step in steps:
        optimizer.schedule(step / total, 1.0)
        loss(value).backward()
        optimizer([value])


def started(role):
    value = torch.zeros(12, 2, requires_grad=True)
    return GuardedAdam({value: role}, 0.03, lambda: True), value


def test_rotated_steps_reach_the_floor_of_a_valley_in_which_adam_crawls():
    (loss, best), distances = narrow_valley(), {}
    for role in (INDUCING_MEAN, PLAIN):
        optimizer, value = started(role)
        descend(optimizer, value, loss, range(300), 300)
        distances[role] = (value - best).norm() / best.norm()
    assert distances[INDUCING_MEAN] < 0.02
    assert distances[PLAIN] > 0.2


def test_a_restored_optimizer_goes_on_exactly():
    loss, _ = narrow_valley()
    (first, value), (second, other) = started(INDUCING_MEAN), started(INDUCING_MEAN)
    descend(first, value, loss, range(13), 40)
    second.set_state(copy.deepcopy(first.get_state()))
    other.data.copy_(value)
    descend(first, value, loss, range(13, 40), 40)
    descend(second, other, loss, range(13, 40), 40)
    assert torch.equal(value, other)


def test_a_matrix_without_a_gradient_stays_where_it_is():
    optimizer, value = started(INDUCING_MEAN)
    descend(optimizer, value, lambda value: 0 * value.sum(), range(3), 3)
    assert not value.any()
