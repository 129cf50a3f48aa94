"""Eigenvalues of a transition's Jacobian. Small states get a dense solve, large ones Arnoldi."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Complex, Float

from silva_jax.diagnostics.jacobian import Map, flatten, full_jacobian
from silva_jax.solvers.space import Space, State, safe_divide
from silva_jax.solvers.staging import stage
from silva_jax.solvers.tracing import retracing_jit

_DENSE = 256
_BASIS = 80
_POWER_STEPS = 300
_TRUSTED_RESIDUAL = 1e-3

Operator = Callable[[Array], Array]


def spectral_radius(f: Map, z: State) -> Float[Array, ""]:
    """The largest modulus of an eigenvalue at `z`. Below 1, plain steps converge near `z`.

    Leading eigenvalues may be complex or tied. The result carries no gradient.
    """
    return damped_spectral_radius(f, z, 1.0)


def damped_spectral_radius(f: Map, z: State, alpha: float) -> Float[Array, ""]:
    """The same for the damped step, whose Jacobian is `(1 - alpha) I + alpha J`."""
    return _radius(f, z, jnp.asarray(alpha))


@retracing_jit
def outer_eigenvalues(f: Map, z: State) -> Complex[Array, " count"]:
    """All eigenvalues for up to 256 entries of state; above that, 80 that outline the spectrum."""
    transpose, start = _operator(f, z)
    if start.size <= _DENSE:
        return _eigenvalues(full_jacobian(f, z))
    return _eigenvalues(_arnoldi(transpose, start)[:-1])


@retracing_jit
def _radius(f: Map, z: State, alpha: Array) -> Float[Array, ""]:
    transpose, start = _operator(f, z)
    alpha = alpha.astype(start.dtype)
    if start.size <= _DENSE:
        return jnp.abs(1 - alpha + alpha * outer_eigenvalues(f, z)).max()

    def damped(vector: Array) -> Array:
        return (1 - alpha) * vector + alpha * transpose(vector)

    def power_step(vector: Array, _: None) -> tuple[Array, Array]:
        image = damped(vector)
        return safe_divide(image, size := Space().norm(image)), size

    # Powers leave only the leading eigenvectors, however many tie, and Arnoldi tells them apart.
    start, sizes = lax.scan(power_step, start, None, _POWER_STEPS)
    hessenberg = _arnoldi(damped, start)
    values, vectors = jnp.linalg.eig(jnp.nan_to_num(hessenberg[:-1]))
    leading = jnp.argmax(jnp.abs(values))
    radius, residual = jnp.abs(values[leading]), jnp.abs(hessenberg[-1, -1] * vectors[-1, leading])
    # If more tie than the basis holds, their mean rate of growth is the better estimate.
    growth = jnp.exp(jnp.log(sizes[_POWER_STEPS // 2 :]).mean())
    return jnp.where((residual <= _TRUSTED_RESIDUAL * radius) & (growth > 0), radius, growth)


def _operator(f: Map, z: State) -> tuple[Operator, Array]:
    """`v -> J' v` on real vectors of at least single precision, and a generic unit vector."""
    flat, vector = flatten(f, z)
    transpose = lax.stop_gradient(stage(flat, vector)[0].jacobian_transpose(vector))
    start = jax.random.normal(
        jax.random.key(0), vector.shape, jnp.promote_types(vector.dtype, "float32")
    )
    return lambda v: transpose(v.astype(vector.dtype)).astype(v.dtype), start / jnp.linalg.norm(
        start
    )


def _eigenvalues(matrix: Array) -> Array:
    matrix = lax.stop_gradient(matrix).astype(jnp.promote_types(matrix.dtype, "float32"))
    return jnp.where(
        jnp.isfinite(matrix).all(), jnp.linalg.eigvals(jnp.nan_to_num(matrix)), jnp.nan
    )


def _arnoldi(operator: Operator, start: Array) -> Float[Array, "basis+1 basis"]:
    """The operator's Hessenberg matrix. Columns past an invariant subspace are zero."""
    noise = 100 * jnp.finfo(start.dtype).eps

    def extend(basis: Array, index: Array) -> tuple[Array, Array]:
        image = operator(basis[index])
        size, column = Space().norm(image), jnp.zeros_like(basis[:, 0])
        for _ in range(2):  # Once is not enough when the basis has nearly closed.
            overlaps = jnp.dot(basis, image, precision="highest")
            image, column = image - jnp.dot(overlaps, basis, precision="highest"), column + overlaps
        length = Space().norm(image)
        length = jnp.where(length <= noise * size, 0, length)
        return basis.at[index + 1].set(safe_divide(image, length)), column.at[index + 1].set(length)

    basis = jnp.zeros_like(start, shape=(_BASIS + 1, start.size)).at[0].set(start)
    return lax.scan(extend, basis, jnp.arange(_BASIS))[1].T
