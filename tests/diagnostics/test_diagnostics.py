import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import silva_jax as sj
from tests.oracles import problem, solve

KEY = jax.random.key(0)


def linear(matrix):
    return jax.tree_util.Partial(jnp.dot, np.float32(matrix))


def rotation(radius, angle):
    return radius * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def with_leading(block, size):
    """A matrix that is far from normal, with this block's eigenvalues and other, smaller ones."""
    random = np.random.default_rng(0)
    rest = np.diag(random.uniform(-0.55, 0.55, size - len(block)))
    basis = np.eye(size) + 0.5 * random.normal(size=(size, size)) / np.sqrt(size)
    return basis @ scipy.linalg.block_diag(block, rest) @ np.linalg.inv(basis)


LEADING = {
    "complex": rotation(0.63, 1),
    "opposite": np.diag([0.63, -0.63]),
    "repeated": 0.9 * np.eye(3),
    "on a circle": 1.2 * np.roll(np.eye(12), 1, 0),
    "nearly tied": np.diag([0.99, 0.989, -0.9895]),
}


@pytest.mark.parametrize("size", [20, 400])
@pytest.mark.parametrize("case", LEADING)
def test_spectral_radii_match_dense_eigenvalues(case, size):
    matrix, z = with_leading(LEADING[case], size), jnp.zeros(size)
    eigenvalues = np.linalg.eigvals(matrix)
    assert sj.spectral_radius(linear(matrix), z) == pytest.approx(abs(eigenvalues).max(), 2e-3)
    damped = abs(0.6 + 0.4 * eigenvalues).max()
    assert sj.damped_spectral_radius(linear(matrix), z, 0.4) == pytest.approx(damped, 2e-3)


def test_a_complex_pytree_state_and_a_zero_jacobian():
    state = {"a": jnp.zeros(2, complex), "b": jnp.zeros(())}
    assert sj.spectral_radius(
        lambda z: {"a": 0.7j * z["a"], "b": z["b"] / 2}, state
    ) == pytest.approx(0.7)
    assert sj.spectral_radius(linear(np.zeros((400, 400))), jnp.zeros(400)) == 0


def test_the_jacobian_norm_and_its_gradient_are_unbiased():
    K, z = problem(batch=1)[0], jnp.zeros(12)

    def estimate(K):
        return sj.hutchinson_jacobian_norm(lambda z: jnp.tanh(K @ z), z, 4000, key=KEY)

    value, gradient = jax.jit(jax.value_and_grad(estimate))(K)
    assert value == pytest.approx(np.sum(K**2), 0.03)
    assert np.linalg.norm(gradient - 2 * K) < 0.1 * np.linalg.norm(2 * K)
    assert sj.jacobian_regularization_loss(lambda z: z / 2, z, key=KEY) == 0.25


@pytest.mark.parametrize(
    ("eigenvalues", "words"),
    [
        ([-3, 0.5], "oscillate"),
        ([1.5, 0], "no damping helps"),
        ([0.999, 0], "Damping will not help"),
        ([-0.999, 0], "would bring the rate"),
        ([0.5, 0], "is stable"),
        ([np.nan, 0], "not finite"),
    ],
)
def test_the_report_says_why_and_its_damping_works(eigenvalues, words):
    matrix = np.diag(np.float32(eigenvalues))
    report = sj.stability_report(linear(matrix), jnp.ones(2))
    assert words in str(report)
    if words == "oscillate":
        assert report.best_alpha == pytest.approx(2 / 4.5, 0.05)
        options = {"transition": lambda K, z, u: z @ K + u, "solver": "picard"}
        assert solve(matrix, np.ones(2, "float32"), alpha=report.best_alpha, **options).converged


def test_the_report_notices_a_map_that_jumps():
    assert "jumps" in str(sj.stability_report(lambda z: z / 4 - jnp.sign(z), jnp.ones(2)))


def test_plots_show_the_measured_values(tmp_path):
    result = solve(*problem(), solver="picard")
    (line,) = sj.plot_residuals(result).axes[0].lines
    assert line.get_ydata()[-1] == result.residual
    figure = sj.plot_spectrum(sj.stability_report(linear(rotation(0.5, 1)), jnp.ones(2)))
    np.testing.assert_allclose(np.hypot(*figure.axes[0].lines[0].get_data()), 0.5, 1e-5)
    figure.savefig(tmp_path / "spectrum.png")
