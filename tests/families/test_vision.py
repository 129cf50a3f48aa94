"""Diffusion, matting, optical flow and the multiscale network."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
import scipy.ndimage

import silva_jax as sj
from silva_jax.families import flow as flows, matting
from silva_jax.nn.warping import resize_flow
from tests.oracles import RUNTIME_ERRORS, assert_close, dense_matrix, shaken

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
IMAGES, NOISE = RANDOM.random((2, 2, 1, 4, 5), np.float32)
KNOWN = RANDOM.random((4, 5)) < 0.5


def gaussian_noise(x, level):
    """The exact noise predictor for data that is normal, with correlated pixels."""
    spread = level * (0.1 * jnp.eye(20) + 0.3) + (1 - level) * jnp.eye(20)
    centred = x.ravel() - 0.5 * jnp.sqrt(level)
    return jnp.sqrt(1 - level) * jnp.linalg.solve(spread, centred).reshape(x.shape)


def test_the_parallel_ddnm_chain_and_its_gradient_equal_the_sequential_sampler():
    model = sj.SILVADiffusionRestorationEquilibrium(
        1, 12, denoiser=gaussian_noise, eta=0.6, chain="ddnm", key=KEY
    )
    levels, kicks = np.float32(model.signal_levels), model.context(IMAGES, key=KEY).kicks

    def sequential(start):
        def step(x, parts):
            now, then, kick = parts
            noise = jax.vmap(gaussian_noise, (0, None))(x, now)
            clean = jnp.where(KNOWN, IMAGES, (x - jnp.sqrt(1 - now) * noise) / jnp.sqrt(now))
            return jnp.sqrt(then) * clean + jnp.sqrt(1 - then) * (0.8 * noise + 0.6 * kick), None

        return jax.lax.scan(step, start, (levels[:-1], levels[1:], kicks.swapaxes(0, 1)))[0]

    def with_gradient(sample):
        return jax.jit(lambda x: (sample(x), jax.grad(lambda x: jnp.sin(sample(x)).sum())(x)))(
            NOISE
        )

    ours = with_gradient(lambda start: model(IMAGES, KNOWN, start, key=KEY))
    assert_close(ours, with_gradient(sequential))
    assert np.array_equal(ours[0][..., KNOWN], IMAGES[..., KNOWN])
    # The start is already the root, and sweeps from any other reach it too.
    solved = model(IMAGES, KNOWN, NOISE, key=KEY, return_result=True)
    assert not solved.iterations.any()
    assert_close(model(IMAGES, KNOWN, NOISE, key=KEY, z0=0 * solved.state), ours[0])


def test_the_masked_chain_is_its_denoiser_applied_in_turn():
    def blur(x):
        return (x + jnp.roll(x, 1, 2)) / 2

    model, x = sj.SILVADiffusionRestorationEquilibrium(1, 20, denoiser=blur, key=KEY), NOISE
    for _ in range(19):
        x = np.where(KNOWN, IMAGES, (x + np.roll(x, 1, 3)) / 2)
    holed = np.where(KNOWN, IMAGES, np.nan)
    assert_close(model(holed, mask=np.uint8(255 * KNOWN), initial_noise=NOISE), x)
    with pytest.raises(ValueError, match=r"mask of shape \(4, 5\).*got \(5, 4\)"):
        model(IMAGES, KNOWN.T)


PHOTO = RANDOM.random((1, 3, 7, 6), np.float32)
TRIMAP = np.repeat(np.float32([0, 0.5, 1]), [6, 30, 6]).reshape(1, 1, 7, 6)


def test_the_matting_weights_derivatives_match_differences(x64):
    photo, ridge = np.float64(PHOTO[..., :3, :4]), np.float64(0.01)
    jax.test_util.check_grads(jax.jit(matting._window_fit), (photo, ridge), 1, eps=1e-6)


def test_the_matte_solves_the_closed_form_system_over_the_unknown_pixels():
    model = sj.SILVAImageMattingEquilibrium(
        3, 2, contraction=0.98, encoder=lambda x: x[:2], key=KEY
    )
    _, kappa, guess = eqx.filter_jit(model.context)(PHOTO, TRIMAP).propagation
    laplacian, pixels = np.zeros((42, 42)), np.arange(42).reshape(7, 6)
    for window in np.lib.stride_tricks.sliding_window_view(pixels, (3, 3)).reshape(-1, 9):
        colours = np.column_stack([np.ones(9), PHOTO.reshape(3, -1).T[window]])
        laplacian[np.ix_(window, window)] += np.eye(9) - colours @ np.linalg.pinv(colours)
    unknown, kappa = TRIMAP.ravel() == 0.5, np.ravel(kappa)
    step = (unknown * kappa)[:, None] * (np.eye(42) - laplacian / 9)
    source = np.where(unknown, (1 - kappa) * guess.ravel(), TRIMAP.ravel())
    alpha = model(PHOTO, TRIMAP).ravel()
    assert_close(alpha, np.linalg.solve(np.eye(42) - step, source), 2e-3)
    assert np.array_equal(alpha[~unknown], TRIMAP.ravel()[~unknown])
    # Faint grey texture is where the channels are nearly dependent and the ridge matters.
    faint = eqx.filter_jit(model.context)(0.02 * PHOTO[:, [0, 0, 0]], TRIMAP).propagation
    assert (
        np.linalg.norm(dense_matrix(faint._replace(guess=0), TRIMAP.shape), 2) <= model.contraction
    )


def test_trimaps_in_any_range_agree_and_a_refiner_follows_the_specification():
    parts = {"encoder": lambda x: x[:2], "refiner": lambda x: x[:1] - x[1:2]}
    model = sj.SILVAImageMattingEquilibrium(3, 2, contraction=0.5, **parts, key=KEY)
    alpha, grey = model(PHOTO, TRIMAP), np.uint8(np.ceil(255 * TRIMAP))
    assert_close(alpha, np.where(TRIMAP == 0.5, jax.nn.sigmoid(alpha / 2 - PHOTO[:, :1]), TRIMAP))
    for trimap in (grey, grey[:, 0], grey.repeat(3, 1), 1.0 * grey, 257 * np.uint16(grey)):
        assert eqx.tree_equal(model.context(PHOTO, trimap), model.context(PHOTO, TRIMAP))
    with pytest.raises(RUNTIME_ERRORS, match="palette indices"):
        model.context(PHOTO, np.uint8(2 * TRIMAP))


def test_warps_and_lookups_match_scipy_and_the_all_pairs_volume():
    first, second, flow = np.float32(RANDOM.normal(size=(3, 2, 4, 5)))
    places, volume = np.indices((4, 5)) + flow[::-1], np.einsum("cab,cxy->abxy", first, second)

    def read(image, places):
        return scipy.ndimage.map_coordinates(image, places, order=1, mode="nearest")

    assert_close(jax.jit(sj.warp)(second, flow), np.stack([read(x, places) for x in second]))
    offsets = np.array(list(itertools.product([-1, 0, 1], repeat=2)))[..., None, None]
    expected = [read(volume / 2**0.5, [*np.indices((4, 5)), *(places + d)]) for d in offsets]
    assert_close(
        jax.jit(sj.correlation_lookup, static_argnums=3)(first, second, flow, 1), np.stack(expected)
    )
    assert_close(resize_flow(jnp.ones((2, 4, 5)), (12, 10))[:, 3, 3], np.array([2, 3]))


def test_each_warps_system_contracts_with_a_real_spectrum_for_any_weights():
    model, linearise = sj.SILVADEQFlow(1, 2, 4, 0, key=KEY), jax.jit(lambda f, *x: f(*x))
    first, warped, flow = np.float32(RANDOM.normal(size=(3, 1, 2, 4, 5)))
    for seed in range(3):
        system = linearise(shaken(model.update, seed, seed), first, warped, first[:, :1], flow)
        linear = system._replace(source=0 * flow)
        values = np.linalg.eigvals(
            dense_matrix(eqx.Partial(flows.transition, None, system=linear), flow.shape)
        )
        assert np.abs(values).max() <= 1 / 1.01 + 1e-5 and np.abs(values.imag).max() < 1e-3


def test_a_translation_is_found_from_coarse_to_fine_and_from_a_warm_start():
    scene = scipy.ndimage.gaussian_filter(RANDOM.normal(0.5, 1, (1, 1, 40, 60)), 1.5)
    first, second = scene[..., 5:32, 10:41], scene[..., 7:34, 7:38]
    model, truth = sj.SILVADEQFlow(1, 3, 4, 0, key=KEY), np.reshape([3.0, -2.0], (1, 2, 1, 1))
    assert np.abs(model(first, second) - truth)[..., 4:-4, 4:-4].mean() < 0.05

    settle = sj.SILVADEQFlow(
        1, 1, corr_radius=0, encoder=lambda x: x, update=lambda x: 0 * x[:2], levels=1, key=KEY
    )
    start = np.broadcast_to(truth, (1, 2, 27, 31))
    assert_close(settle(first, second, initial_flow=start), start)


def test_every_scale_reads_every_other_and_dropout_is_held():
    model = sj.SILVAMultiscaleDEQ(1, (2, 2, 2), expansion=1, groups=1, dropout=0.3, key=KEY)
    images = RANDOM.random((1, 1, 7, 5), np.float32)

    @jax.jit
    def blocks(key):
        context = model.context(images, key=key)
        return jax.jacfwd(lambda z: model.transition(z, context))(context.injected), context.kept

    jacobian, kept = blocks(KEY)
    assert [block[0].shape[1:3] for block in jacobian] == [(7, 5), (4, 3), (2, 2)]
    assert all(np.abs(block).max() > 0 for row in jacobian for block in row)
    assert not eqx.tree_equal(kept, blocks(jax.random.key(1))[1])


def test_scores_match_values_worked_out_directly():
    truth, trimap = np.zeros((20, 20)), np.full((20, 20), 0.5)
    truth[:, :8], trimap[:, 0] = 1, 1
    island = truth.copy()
    island[3:5, 15:17] = 0.5
    errors = sj.matting_errors(island, truth, trimap)
    assert errors["sad"] == errors["connectivity"] == pytest.approx(0.002)
    assert errors["mse"] == pytest.approx(1 / 380) and errors["gradient"] > 0
    assert not any(sj.matting_errors(truth, truth, trimap).values())
    assert sj.spectral_angle(np.array([[2.0], [0]]), np.array([[1.0], [1]])) == pytest.approx(45)
    assert sj.end_point_error(np.zeros((2, 2)), np.array([[3, np.nan], [4, np.nan]])) == 5
    assert sj.image_scores(trimap[None] - 0.1, trimap[None])["psnr"] == pytest.approx(20)
