"""Threads, forked processes, limits, and torch's and Pyro's global state."""

import multiprocessing
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_array_equal
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from threadpoolctl import threadpool_info, threadpool_limits
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.fields.priors import on_device
from tests.examples import QUICK, ROOT, SMALL, spirals


def fit_and_forecast(seed):
    result = pg.fit(spirals(rows=8), model=("ode", "sde")[seed % 2], seed=seed, **QUICK)
    return result.predict(context=3, num_samples=40).samples


def test_threads_give_the_numbers_of_serial_calls():
    serial = list(map(fit_and_forecast, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(fit_and_forecast, range(4))), serial)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_pool_works_after_rollouts_on_several_threads(fitted):
    expected = fit_and_forecast(0)
    torch.set_num_threads(2)
    try:
        fitted.predict(until=200, num_samples=32)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert_array_equal(pool.apply_async(fit_and_forecast, [0]).get(120), expected)
    finally:
        torch.set_num_threads(1)


@pytest.mark.slow
def test_a_spawned_pool_works_too():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_array_equal(pool.apply(fit_and_forecast, [0]), fit_and_forecast(0))


def test_an_empty_cache_file_is_compiled_again(tmp_path):
    (tmp_path / "loop.py").write_text(
        "import pathlib\n"
        "from pyro_gpode.solvers.fused.runtime import entry\n"
        "def double(x): return 2 * x\n"
        "entry(double)(1)\n"
        "cached = list(pathlib.Path(__file__).parent.rglob('*.nb?'))\n"
        "for path in cached: path.write_bytes(b'')\n"
        "double.__qualname__ = 'double'\n"
        "assert cached and entry(double)(4) == 8\n"
    )
    subprocess.run([sys.executable, tmp_path / "loop.py"], check=True, cwd=ROOT)


def test_a_forecast_past_the_free_memory_is_refused(fitted):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (12 * 10**9, before[1]))
    try:
        with pytest.raises(pg.UsageError, match=r"would need 24.6 GB of memory"):
            fitted.predict(num_samples=10**6)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("model", ["auto", "ode"])
@pytest.mark.parametrize(("gap", "max_step"), [(1, 1e-6), (1e9, None)])
def test_too_many_steps_are_refused_at_once_in_one_line(gap, max_step, model):
    t = np.append(np.arange(99.0), 98 + gap)
    data = pg.Sequences(np.sin(np.arange(100) / 3)[None, :, None], t)
    with pytest.raises(pg.UsageError, match=r"^The number of solver steps[^\n]*$"):
        pg.fit(data, model=model, max_step=max_step, progress=False)


def test_inference_mode_changes_nothing():
    expected = fit_and_forecast(0)
    with torch.inference_mode():
        assert_array_equal(fit_and_forecast(0), expected)


def test_pyros_store_saves_and_loads_a_model(tmp_path):
    data = spirals()
    (model, guide), (new_model, new_guide) = (pg.build(data, **SMALL) for _ in range(2))
    SVI(model, guide, Adam({"lr": 0.1}), Trace_ELBO()).step(model.batch(data))
    pyro.get_param_store().save(tmp_path / "store")
    pyro.clear_param_store()
    pyro.get_param_store().set_state(torch.load(tmp_path / "store", weights_only=False))
    Trace_ELBO().loss(new_model, new_guide, model.batch(data))
    assert_close(new_model.state_dict(), model.state_dict())
    assert_close(new_guide.state_dict(), guide.state_dict())


def test_a_whole_autoguide_refuses_a_minibatch():
    data = spirals()
    model = pg.build_model(data, guide_start="guess", **SMALL)
    with pytest.raises(pg.UsageError, match="minibatch"):
        pg.guides.autoguide(AutoNormal, model, data)(model.batch(data, indices=[2, 0]))


def test_a_prior_moves_to_the_models_device():
    prior = dist.LogNormal(0.0, 1.0).expand([2]).to_event(1)
    moved = on_device(prior, torch.device("meta"))
    assert moved.base_dist.base_dist.loc.is_meta and not prior.base_dist.base_dist.loc.is_meta


def test_a_fit_does_not_depend_on_the_threads_of_numpy_and_leaves_them_as_they_were():
    def fitted_with(threads):
        with threadpool_limits(threads, "blas"):
            before = threadpool_info()
            result = pg.fit(spirals(), prior="rbf", model="ode", steps=1, progress=False)
            assert threadpool_info() == before
        return result.log_evidence()

    assert fitted_with(2) == fitted_with(1)
