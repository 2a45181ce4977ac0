"""The first guesses of codes, and the forces between objects, against the truth."""

import numpy as np
import pytest
import torch
from scipy.special import ellipk

import pyro_gpode as pg
from pyro_gpode.data.digits import threes, turning
from pyro_gpode.data.units import FieldUnits, Units
from pyro_gpode.fields.contacts import Contacts
from pyro_gpode.fields.drawn import row_jacobian
from pyro_gpode.fields.objects import ObjectsProcess
from pyro_gpode.fitting.laplace.bases import Pairs, Waves
from pyro_gpode.forecasting.pixels import PixelErrors
from pyro_gpode.kernels.of_codes import pair_features
from pyro_gpode.models.images.alike import Alike, Finder
from pyro_gpode.models.images.bounces import find_contacts
from pyro_gpode.models.images.coding import Coding, _jitter
from pyro_gpode.models.images.film import Film
from pyro_gpode.models.images.projected import slowest_features
from pyro_gpode.models.images.spinning import Spinning
from pyro_gpode.models.images.storing import flattened, rebuilt
from pyro_gpode.solvers.reference import rk4_step
from tests.examples import prior_sites
from tests.examples import process as process_of

DOWN, RIGHT = np.indices((32, 32)) - 15.5


def rod_angles(frames):
    return np.arctan2((frames * RIGHT).sum((-2, -1)), (frames * DOWN).sum((-2, -1)))


def test_the_generated_pendulum_has_the_period_of_its_amplitude():
    data = pg.datasets.pendulum(1, frames=120, max_angle=1.0)
    angle, t = rod_angles(data.y[0]), data.t[0]
    rising = np.flatnonzero((angle[:-1] < 0) & (angle[1:] >= 0))
    crossings = t[rising] - angle[rising] * 0.06 / np.diff(angle)[rising]
    exact = 4 * ellipk(np.sin(abs(angle).max() / 2) ** 2) / 9.81**0.5
    np.testing.assert_allclose(np.diff(crossings), exact, rtol=2e-3)


def test_like_objects_are_followed_through_their_collisions():
    film = Film.from_data(pg.datasets.balls(6, number=3))
    finder = next(f for f in Finder.all_for(film) if f.count == 3 and f.sign == 1)
    places = finder.places(film)
    speeds = np.diff(places.reshape(6, 31, 3, 2), axis=1)
    # Collisions keep the energy, and a swap of two objects would be a jump of a diameter.
    assert np.median(np.square(speeds).sum((2, 3))) == pytest.approx(3 * 1.6**2, rel=0.02)
    assert np.linalg.norm(speeds, axis=-1).max() < 3
    scene = Alike.from_film(film, finder, places, True, None)
    drawn = scene.decode(places.reshape(-1, 6), scene.appearance(film, places.reshape(-1, 6)))
    assert np.square(drawn - film.frames).mean() < 0.03 * film.frames.var(0).mean()


def test_the_order_of_like_objects_is_no_error_of_redrawing():
    film = Film.from_data(pg.datasets.balls(6, number=2))
    finder = next(f for f in Finder.all_for(film) if f.count == 2 and f.sign == 1)
    places = finder.places(film)
    scene = Alike.from_film(film, finder, places, True, None)
    for order in ([0, 1], [1, 0]):
        codes = places[:, order].reshape(-1, 4)
        assert _jitter(scene, film, codes, scene.appearance(film, codes)) < 0.2  # in pixels


def test_turning_planes_give_the_angle_in_radians_and_survive_being_stored():
    data = turning(threes()[:60])
    coding = Coding.from_scene(Spinning.from_film(Film.from_data(data), None), data, None)
    coding = rebuilt(flattened(coding, "coding"), "coding")
    unseen = turning(threes()[60:64], turns=3)
    angles = coding.scale * coding.read(unseen).codes[..., 0]
    np.testing.assert_allclose(
        abs(angles - angles[:, :1]) - np.arange(48) * np.pi / 8, 0, atol=0.05
    )
    assert coding.misfit(unseen) < 0.15


def test_the_slowest_features_put_a_loop_on_a_circle():
    film = Film.from_data(pg.datasets.pendulum(40))
    features = film.frames.reshape(len(film.t), -1) @ slowest_features(film)[:, :2]
    angles = rod_angles(film.frames[:, 0])
    loop = features[np.argsort(angles)][::20] - features.mean(0)
    turned = np.unwrap(np.arctan2(*loop.T))
    assert abs(turned[-1] - turned[0]) == pytest.approx(2 * np.pi, abs=0.5)


def test_a_floor_and_its_restitution_are_found_under_gravity():
    rng, t = np.random.default_rng(0), np.tile(np.arange(60.0), (20, 1))
    place, speed, places = rng.uniform(2, 6, (20, 2)), rng.normal(0, 0.1, (20, 2)), []
    for _ in range(60):
        places.append(place.copy())
        for _ in range(200):
            speed[:, 0] -= 0.05 / 200
            place += speed / 200
            speed[(place[:, 0] < 0) & (speed[:, 0] < 0), 0] *= -0.8
    contacts = find_contacts(np.stack(places, 1)[:, :, None], t)[0]
    np.testing.assert_allclose(contacts.normals, [[-1, 0]], atol=1e-9)
    assert contacts.restitution == pytest.approx(0.8, abs=0.02)
    assert -0.2 < contacts.edges[0] < 0 and contacts.reach == 0


def test_a_smooth_force_is_no_wall():
    t = np.tile(np.arange(50.0), (20, 1))
    angles = 2 * np.sin(0.2 * t + np.arange(20)[:, None])
    assert find_contacts(np.stack([np.cos(angles), np.sin(angles)], -1)[:, :, None], t) is None


@pytest.mark.parametrize("restitution", [1.0, 0.5])
def test_a_head_on_collision_keeps_the_momentum_and_that_share_of_the_closing_speed(restitution):
    contacts = Contacts(np.zeros((0, 2)), np.zeros(0), 1.0, 0.1, restitution)
    state = torch.tensor([[[0.0, 0], [1.2, 0]], [[1, 0], [0, 0]]], dtype=torch.float64)
    for _ in range(1000):
        state = rk4_step(
            lambda z: torch.stack([z[1], contacts.acceleration(*z, torch.zeros(1, 1))]), state, 5e-4
        )
    expected = [(1 - restitution) / 2, (1 + restitution) / 2]
    np.testing.assert_allclose(state[1, :, 0], expected, atol=5e-3)


def test_a_pairwise_field_treats_all_objects_alike_and_matches_the_fits_basis():
    none, kernel = torch.zeros(0), pg.kernels.parse("polynomial+pairwise")
    units = FieldUnits(Units(torch.zeros(12), torch.ones(12)), Units(none, none), 1.0, 2)
    process = ObjectsProcess(3, None, kernel, units, 0, 1, 0).double()
    sites, state = prior_sites(process, 1), torch.randn(1, 5, 2, 3, 2, dtype=torch.float64)
    field, swap = process.field(sites), [2, 0, 1]
    rate, swapped = (field(z.flatten(2)).view_as(z) for z in (state, state[:, :, :, swap]))
    torch.testing.assert_close(swapped, rate[:, :, :, swap])

    x = torch.cat([state[0, :, :, 0].flatten(1), state[0, :, 0, 1:].flatten(1)], 1)
    weights, basis = sites["inducing_pairwise"][0], Pairs(2)
    local = basis.at(x.numpy())
    first = field.only("pairwise")(state.flatten(2))[0, :, 6:8].detach()
    np.testing.assert_allclose(local.values @ weights.numpy(), first, atol=1e-9)

    def push(place):
        return pair_features(place - x[0, 4:].view(2, 2)) @ weights

    exact = torch.func.jacrev(push)(x[0, :2])
    np.testing.assert_allclose(basis.jacobian(local, weights.numpy().T)[0, :, :2], exact, atol=1e-3)


def test_the_periodic_field_repeats_and_matches_the_fits_basis():
    process = process_of("periodic", states=2, inputs=0, order=2)
    sites, state = prior_sites(process, 1), torch.randn(1, 5, 2).double()
    field, local = process.field(sites), Waves().at(state[0].numpy())
    weights = 0.6**0.5 * sites["inducing_periodic"][0].numpy()
    with torch.no_grad():
        torch.testing.assert_close(
            field(state + torch.tensor([2 * np.pi, 0])), field(state), atol=1e-5, rtol=0
        )
        np.testing.assert_allclose(local.values @ weights, field(state)[0, :, 1:], atol=1e-6)
    slopes = row_jacobian(field, state)[0, :, 1:].detach()
    np.testing.assert_allclose(Waves().jacobian(local, weights.T), slopes, atol=1e-6)


def test_pixel_errors_give_the_spread_and_the_quantiles_of_known_noise():
    noisy = np.random.default_rng(0).normal(0.5, 0.05, (20, 8, 12, 12))
    errors = PixelErrors.from_redrawn(
        pg.Sequences(noisy), lambda frames: np.full_like(frames.y, 0.5)
    )
    drawn = np.full((4, 100), 0.5, np.float32)
    np.testing.assert_allclose(errors.variance(drawn) ** 0.5, 0.05, rtol=0.05)
    np.testing.assert_allclose(np.quantile(errors.added_to(drawn), 0.95, 0), 0.582, atol=0.008)
