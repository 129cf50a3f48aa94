"""Test problems, and their answers by dense float64 algebra in NumPy."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

from silva_jax import SolverConfig, solve_equilibrium

METHODS = ["auto", "picard", "anderson", "broyden", "newton"]
# For tests whose subject is not the solver: "auto" takes three to four times as long to compile.
PICARD_OPTIONS = {"solver": "picard", "backward_solver": "picard"}
PICARD_CONFIG = SolverConfig(**PICARD_OPTIONS)
# Whether an error from a callback keeps its type depends on how JAX dispatched the call.
RUNTIME_ERRORS = (RuntimeError, ValueError)


def tanh_map(K, z, u):
    return jnp.tanh(z @ K + u)


def affine_map(K, z, u):
    return z @ K + u


def problem(width=12, batch=3, norm=0.8, kind="general", scale=0.5, seed=0):
    """Float32 weights of the given spectral norm, and inputs."""
    random = np.random.default_rng(seed)
    G = random.normal(size=(width, width))
    K = {"general": G, "symmetric": G + G.T, "skew": G - G.T, "positive": G @ G.T}[kind]
    K, u = norm * K / np.linalg.norm(K, 2), scale * random.normal(size=(batch, width))
    return K.astype("float32"), u.astype("float32")


def solve(K, u, transition=tanh_map, z0=None, probe=None, **options):
    z0 = jnp.zeros_like(u) if z0 is None else z0
    return solve_equilibrium(transition, K, z0, u, SolverConfig(**options), probe=probe)


def exact(K, u, start=None):
    """The root of `tanh_map`, by Newton's method, and the gradients of `sum(sin(z))`."""
    K, u = np.float64(K), np.float64(u)
    z = np.zeros_like(u) if start is None else np.array(start, float)
    for _ in range(30):
        value = np.tanh(z @ K + u)
        system = np.eye(len(K)) - (1 - value**2)[:, :, None] * K.T
        z += np.linalg.solve(system, (value - z)[..., None])[..., 0]
    np.testing.assert_allclose(np.tanh(z @ K + u), z, atol=1e-13)
    du = (1 - z**2) * np.linalg.solve(system.mT, np.cos(z)[..., None])[..., 0]
    return z, (z.T @ du, du)


@functools.cache
def _jit_gradient(**options):
    def loss(K, u):
        result = solve(K, u, **options)
        return jnp.sin(result.z).sum(), result

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


def root_and_gradients(K, u, **options):
    gradients, result = _jit_gradient(**options)(K, u)
    return result, gradients


def assert_close(actual, expected, tolerance=1e-4):
    """Every leaf is within `tolerance`, relative to its norm."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, complex), np.asarray(b, complex)
        assert a.shape == b.shape
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def dense_matrix(function, shape):
    """The matrix of a linear function of arrays of `shape`."""
    basis = np.eye(np.prod(shape), dtype="f4").reshape(-1, *shape)
    columns = jax.jit(lambda basis: jax.vmap(lambda x: function(x))(basis))(basis)
    return np.asarray(columns).reshape(len(basis), -1).T * np.float64(1)


def shaken(model, size, seed=0):
    """The model with normal noise added to every weight."""
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + np.float32(random.normal(0, size, x.shape)), model)


def directional_difference(function, point, direction, step=1e-6):
    """The central difference of a scalar function, for use in float64."""
    ahead, behind = (
        jax.tree.map(lambda x, d, s=s: x + s * d, point, direction) for s in (step, -step)
    )
    return (function(ahead) - function(behind)) / (2 * step)


@contextlib.contextmanager
def count_compilations():
    events = []

    def listen(name, seconds, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
