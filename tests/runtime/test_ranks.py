"""Data-parallel training on two local processes."""

import torch
from torch import distributed, multiprocessing
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.fitting.svi.objective import Objective
from pyro_gpode.forecasting.posterior import prepared
from tests.examples import QUICK, SMALL, spirals


def gradients():
    """The `map` guide draws nothing for a sequence, so sharding leaves the draws as they are."""
    data = spirals(5)
    posterior = prepared(*pg.build(data, guide="map", **SMALL), data)
    fitted, objective = posterior.fitted, Objective(1, list(posterior.fitted.parameters.values()))
    torch.manual_seed(0)
    with fitted.scope():
        objective.loss_and_grads(fitted.model, fitted.guide, posterior.estimator.rows.all)
    return {name: p.grad for name, p in fitted.parameters.items() if p.grad is not None}


def work(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    found = gradients(), pg.fit(spirals(5), out=folder / "run", **QUICK)._posterior.fitted.state()
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_give_one_processes_gradients_and_end_alike(tmp_path):
    expected = gradients()
    multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first[0], expected, rtol=1e-3, atol=1e-3)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(pg.load(tmp_path / "run")._posterior.fitted.state(), first[1], rtol=0, atol=0)
