"""The priors, the sensing operators, and the families that invert a known measurement."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import skimage.transform
from sklearn.linear_model import ElasticNet

import silva_jax as sj
from silva_jax.experiments.tasks.reconstruction import total_variation
from silva_jax.families.snapshot import project
from tests.oracles import RUNTIME_ERRORS, assert_close, dense_matrix, shaken

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
IMAGE, MASK = RANDOM.random((1, 7, 7), np.float32), RANDOM.random((7, 7)) < 0.5
KERNEL, MATRIX = RANDOM.random((3, 3)), np.complex64(RANDOM.normal(size=(9, 49, 2)) @ [1, 1j])
OPERATORS = {
    "blur": sj.BlurOperator(KERNEL),
    "mask": sj.MaskOperator(255 * MASK),
    "fourier": sj.MaskedFourierOperator(MASK),
    "radon": sj.RadonOperator(7, 3),
    "matrix": sj.MatrixOperator(MATRIX, IMAGE.shape),
    "function": sj.FunctionOperator(lambda x: x[:, ::2] * 3, image_shape=IMAGE.shape),
    "lineax": sj.FunctionOperator(sj.BlurOperator(KERNEL).as_lineax(IMAGE)),
}


@pytest.mark.parametrize(
    ("prior", "shape"),
    [
        (lambda: sj.RidgePrior(1, 6, 3, key=KEY), (1, 9, 8)),
        (lambda: sj.RidgePrior(1, 6, (2, 3, 2), key=KEY), (1, 3, 5, 4)),
        (lambda: sj.RidgePrior(4, 4, 2, components=2, key=KEY), (4, 4, 5)),
        (lambda: sj.RidgePrior(1, 6, 3, convex=False, threshold=0.2, key=KEY), (1, 9, 8)),
        (lambda: sj.BoundedCNNPrior(2, 3, 2, key=KEY), (2, 5, 4)),
    ],
)
def test_a_priors_constant_holds_for_any_weights(prior, shape):
    prior, jacobian = prior(), jax.jit(lambda prior, x: jax.jacfwd(prior)(x))
    for seed, size in enumerate([0.0, 0.3, 3.0]):
        x = 10.0**-seed * np.random.default_rng(seed).random(shape, np.float32)
        J = np.reshape(jacobian(shaken(prior, size, seed), x), (x.size, -1))
        assert np.linalg.norm(J, 2) <= prior.lipschitz_constant() + 1e-5
        if isinstance(prior, sj.RidgePrior):
            assert_close(J, J.T)
            assert np.linalg.eigvalsh(J).min() > -1e-5


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operators_adjoint_and_norm_match_its_matrix(name):
    operator = OPERATORS[name]
    A, y = dense_matrix(operator, IMAGE.shape), operator(IMAGE[:, ::-1])
    found = eqx.filter_jit(
        lambda op: (op.adjoint(y, IMAGE), op.normal(IMAGE), op.squared_norm(IMAGE))
    )
    adjoint, normal, norm = found(operator)
    gram = (A.conj().T @ A).real
    assert_close(adjoint.ravel(), (A.conj().T @ y.ravel()).real)
    assert_close(normal.ravel(), gram @ IMAGE.ravel())
    assert 0.9 < norm / np.linalg.norm(gram, 2) < 1.4


def test_operators_measure_as_other_libraries_do():
    assert_close(OPERATORS["blur"](IMAGE)[0], scipy.ndimage.convolve(IMAGE[0], KERNEL, mode="wrap"))
    pair = np.concatenate([IMAGE, IMAGE.mT])
    spectrum = MASK * np.fft.fft2(pair[0] + 1j * pair[1], norm="ortho")
    assert_close(OPERATORS["fourier"](pair)[0], spectrum)
    blob = scipy.ndimage.gaussian_filter(np.pad([[1.0]], [(12, 18), (17, 13)]), 2.5)
    theirs = skimage.transform.radon(blob, [0, 30, 120], circle=False)[7:-6].T
    radon = sj.RadonOperator(31, np.radians([0, 30, 120]))
    assert_close(31 * radon(np.float32(blob[None]))[0, :, 8:-8], theirs, 0.02)


@pytest.mark.parametrize("name", ["fourier", "radon"])
def test_with_a_quadratic_prior_the_image_solves_a_linear_system(name):
    prior = sj.RidgePrior(1, 4, 3, threshold=1e4, decay=0.02, key=KEY)
    operator, y = OPERATORS[name], OPERATORS[name](IMAGE)
    model = sj.SILVAInverseImagingEquilibrium(1, forward_operator=operator, prior=prior, key=KEY)
    A, D = dense_matrix(operator, IMAGE.shape), dense_matrix(prior, IMAGE.shape)
    step, eye = float(model.context(y[None]).step), np.eye(49)
    system = eye - D @ (eye - step * (A.conj().T @ A).real)
    expected = np.linalg.solve(system, step * D @ (A.conj().T @ y.ravel()).real)
    assert_close(model(y[None]).ravel(), expected, 1e-3)
    assert_close(model(y[None], initial=5 + IMAGE[None]).ravel(), expected, 1e-3)


def test_a_given_adjoint_is_checked():
    def context(adjoint):
        options = {"forward_operator": lambda x: jnp.roll(x, 1, 2), "adjoint_operator": adjoint}
        model = sj.SILVAInverseImagingEquilibrium(1, **options, key=KEY)
        return eqx.filter_jit(model.context)(IMAGE[None])

    assert_close(context(lambda y: jnp.roll(y, -1, 2)).start, np.roll(IMAGE[None], -1, 3))
    with pytest.raises(RUNTIME_ERRORS, match="adjoint is wrong"):
        context(lambda y: jnp.roll(y, 1, 2))


def test_images_as_people_hold_them_give_the_right_answer_or_an_error():
    model, pixels = sj.SILVAInverseImagingEquilibrium(3, key=KEY), np.full((1, 3, 7, 7), 51, "u1")
    assert_close(model.context(pixels).start, pixels / 255)
    expansive = sj.SILVAInverseImagingEquilibrium(
        1, prior=sj.RidgePrior(convex=False, key=KEY), key=KEY
    )
    snapshot = sj.SILVASnapshotCompressiveEquilibrium(2, key=KEY)
    for call, message in [
        (lambda: model(pixels.astype(int)), "full scale of int32"),
        (lambda: model(1j * pixels), "complex, but the operator"),
        (lambda: sj.SILVASparseHyperspectralEquilibrium(3, 2, key=KEY)(pixels), "scene's peak"),
        (lambda: model(np.moveaxis(pixels, 1, 3)), "channels first"),
        (lambda: model(pixels[..., 1:], OPERATORS["mask"]), r"mask's size \(7, 7\), got \(7, 6\)"),
        (lambda: expansive(IMAGE[None], OPERATORS["mask"]), "null space"),
        (lambda: snapshot(IMAGE, np.ones((7, 7, 2))), "frames first"),
        (lambda: snapshot(pixels[0], np.ones((2, 7, 7))), "sum of frames"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_unet_prior_converges_on_odd_sizes():
    model = sj.SILVAInverseImagingEquilibrium(1, prior=sj.UNetPrior(1, (2, 2), key=KEY), key=KEY)
    x = model(IMAGE[None])[0]
    assert_close(
        x, jax.jit(lambda x: model.prior(x - model.context(IMAGE[None]).step * (x - IMAGE)))(x)
    )


def test_the_total_variation_baseline_agrees_with_scikit_image():
    expected = skimage.restoration.denoise_tv_chambolle(IMAGE[0], 0.1, 1e-9, 5000)
    assert_close(
        total_variation(IMAGE, sj.IdentityOperator(), IMAGE, np.float32(0.1))[0], expected, 1e-3
    )


def test_a_snapshot_with_uncovered_pixels_solves_the_dense_system():
    video, masks = RANDOM.random((1, 3, 4, 5), np.float32), RANDOM.random((3, 4, 5)) < 0.4
    assert not masks.any(0).all()
    prior = sj.RidgePrior(1, 6, (2, 2, 2), threshold=1e4, decay=0.02, key=KEY)
    model = sj.SILVASnapshotCompressiveEquilibrium(3, prior=prior, key=KEY)
    y, Phi = model.measure(video, masks), np.hstack([np.diag(1.0 * m.ravel()) for m in masks])
    lift, D = np.linalg.pinv(Phi), dense_matrix(prior, video.shape)
    kernel = np.eye(60) - lift @ Phi
    projected = project(video**2, model.context(y, masks))
    assert_close(projected.ravel(), kernel @ video.ravel() ** 2 + lift @ y.ravel())
    assert_close(model.context(y, np.uint8(255 * masks)), model.context(y, masks))
    expected = np.linalg.solve(np.eye(60) - D @ kernel, D @ lift @ y.ravel())
    assert_close(model(y, masks).ravel(), expected, 1e-3)


def test_without_its_prior_the_hyperspectral_code_is_the_elastic_net():
    cube = RANDOM.random((1, 5, 3, 3), np.float32)
    model = sj.SILVASparseHyperspectralEquilibrium(5, 8, prior_scale=0.0, ridge=0.1, key=KEY)
    result = model(cube, return_result=True)
    net = ElasticNet(0.12 / 5, l1_ratio=0.02 / 0.12, fit_intercept=False, tol=1e-10, max_iter=10**5)
    code = net.fit(np.float64(model.dictionary()), cube.reshape(5, -1)).coef_.T
    assert_close(result.state.reshape(8, -1), code, 1e-3)
    assert_close(result.output, model.synthesis(result.state))
    assert_close(np.vdot(model.analysis(cube), result.state), np.vdot(cube, result.output))


@pytest.mark.parametrize("matrix_free", [False, True])
def test_classical_admm_is_tikhonov_at_the_discrepancy_weight(matrix_free):
    A, y = MATRIX[:4, :6] / 3, MATRIX[5:6, :4]
    stacked, goal = np.vstack([A.real, A.imag]), np.append(y.real, y.imag)

    def tikhonov(weight):
        return np.linalg.solve(stacked.T @ stacked + weight * np.eye(6), stacked.T @ goal)

    radius = float(np.linalg.norm(stacked @ tikhonov(0.7) - goal))
    options = {"regularizer": lambda v: v / 2, "noise_radius": radius, "rho": 2.0, "mixing": 0.9}
    model = sj.SILVAMagneticParticleEquilibrium(6, 4, **options, key=KEY)
    state = model(y, (lambda x: A @ x) if matrix_free else A, return_result=True).state
    assert_close((state.image[0], state.prior_split[0]), (tikhonov(0.7),) * 2, 1e-3)
    assert_close(state.data_split[0], stacked @ tikhonov(0.7), 1e-3)
    # The duals balance only if rho weighs the data split.
    assert_close(2 * state.data_dual @ stacked, -state.prior_dual, 1e-3)


def test_the_particle_regulariser_is_firmly_nonexpansive():
    jacobian = jax.jit(lambda prior, x: jax.jacfwd(prior)(x))
    for seed in range(4):
        prior = shaken(sj.ConcentrationPrior(6, 9, key=KEY), 3.0**seed / 9, seed)
        J = jacobian(prior, np.float32(RANDOM.normal(size=6)))
        assert np.linalg.norm(2 * J - np.eye(6), 2) <= 0.98 + 1e-5


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (lambda: sj.SILVAInverseImagingEquilibrium(1, key=KEY), (IMAGE[None], OPERATORS["mask"])),
        (
            lambda: sj.SILVASnapshotCompressiveEquilibrium(8, key=KEY),
            (IMAGE, RANDOM.random((8, 7, 7)) < 0.5),
        ),
        (
            lambda: sj.SILVAMagneticParticleEquilibrium(49, 9, key=KEY),
            (MATRIX.real.T[:2], MATRIX.real),
        ),
        (
            lambda: sj.SILVASparseHyperspectralEquilibrium(31, 96, key=KEY),
            (RANDOM.random((1, 31, 5, 4)),),
        ),
    ],
)
def test_the_four_that_diverge_in_silva_networks_converge_by_default(model, inputs):
    result = model()(*inputs, return_result=True)
    assert result.converged.all() and np.abs(result.output).max() < 5
