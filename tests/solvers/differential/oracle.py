"""Float64 reference roots and gradients, in NumPy and independent of the library.

States are arrays of shape `(maps, size)` that hold the concatenated leaves.
"""

import dataclasses

import numpy as np

STEP_LIMIT = 2000
TOLERANCES = {"float32": 1e-5, "float64": 1e-10}

_MAX_PICARD_STEPS = 30_000
_STEPS_PER_CHECK = 100
_NEWTON_STEPS = 20
_COMPLEX_STEP = 1e-40
# About eight units of float32 roundoff.
_START_PERTURBATION = 1e-6


@dataclasses.dataclass(frozen=True)
class Reference:
    """What Picard iteration from `z0` does for each map.

    Attributes:
        limit: Its limit, or NaN if it has not reached an attracting root after 30,000 steps.
        forward_steps: For each dtype, the first step whose relative error and residual are both
            within the default tolerance; infinite if there is none up to `STEP_LIMIT`.
        backward_steps: The same for the adjoint equation at `limit`, starting from zero.
        is_on_separatrix: Whether a rounding-sized change of `z0` changes the limit.
    """

    limit: np.ndarray
    forward_steps: dict[str, np.ndarray]
    backward_steps: dict[str, np.ndarray]
    is_on_separatrix: np.ndarray


@np.errstate(all="ignore")
def compute_reference(batch):
    z0 = np.concatenate(batch.z0, -1)
    limit = _find_picard_limit(batch, z0) if batch.problem_class.has_root else z0 * np.nan
    is_on_separatrix = np.zeros(len(z0), bool)
    if not batch.problem_class.has_unique_root and z0.any():
        change = _START_PERTURBATION * z0 * np.random.default_rng(0).choice([-1, 1], z0.shape)
        for start in (z0 + change, z0 - change):
            distance = compute_relative_error(batch, _find_picard_limit(batch, start), limit)
            is_on_separatrix |= np.isfinite(limit).all(-1) & ~(distance < 1e-8)

    jacobian, weights = _compute_jacobian(batch, limit), np.concatenate(batch.loss_weights, -1)
    forward_steps = _count_picard_steps(batch, lambda z: apply_transition(batch, z), z0, limit)
    backward_steps = _count_picard_steps(
        batch,
        lambda u: np.vecmat(u, jacobian) + weights,
        np.zeros_like(z0),
        _solve_fixed_point(jacobian.mT, weights),
    )
    return Reference(limit, forward_steps, backward_steps, is_on_separatrix)


def apply_transition(batch, z, parameters=None):
    leaves = batch.problem_class.transition(np, parameters or batch.parameters, *_split(batch, z))
    return np.concatenate(leaves, -1)


def compute_relative_error(batch, actual, expected):
    """The largest over leaves of `|actual - expected| / |expected|`, in the Euclidean norm."""
    ratios = []
    for error, leaf in zip(_split(batch, actual - expected), _split(batch, expected), strict=True):
        scale = np.abs(leaf).max(-1, keepdims=True)
        ratios.append(
            np.linalg.norm(error / scale, axis=-1) / np.linalg.norm(leaf / scale, axis=-1)
        )
    return np.max(ratios, 0)


def refine_root(batch, z):
    """The root to which Newton's method converges from `z`, or NaN."""
    for _ in range(_NEWTON_STEPS):
        previous = z
        z = z + _solve_fixed_point(_compute_jacobian(batch, z), apply_transition(batch, z) - z)
        change = compute_relative_error(batch, previous, z)
        if not (change > 1e-11).any():
            break
    return np.where(change[:, None] <= 1e-10, z, np.nan)


def compute_gradient(batch, root):
    """The loss's implicit-function gradient, with the differentiated parameters concatenated."""
    weights = np.concatenate(batch.loss_weights, -1)
    adjoint = _solve_fixed_point(_compute_jacobian(batch, root).mT, weights)
    entries = []
    for name in batch.problem_class.differentiated:
        value = batch.parameters[name]
        for direction in np.eye(value[0].size).reshape(-1, *value.shape[1:]):
            parameters = batch.parameters | {name: value + 1j * _COMPLEX_STEP * direction}
            tangent = apply_transition(batch, root, parameters).imag / _COMPLEX_STEP
            entries.append(np.vecdot(adjoint, tangent))
    return np.stack(entries, -1)


def detect_kinks(batch, root, distance):
    """Whether the Jacobian jumps when one entry of `root` changes by the relative `distance`."""
    is_on_kink = np.zeros(len(root), bool)
    if batch.problem_class.is_piecewise_linear:
        jacobian, identity = _compute_jacobian(batch, root), np.eye(root.shape[-1])
        for direction in (*identity, *-identity):
            change = _compute_jacobian(batch, root * (1 + distance * direction)) - jacobian
            is_on_kink |= np.abs(change).max((-2, -1)) > 1e-9
    return is_on_kink


def _split(batch, z):
    stop = 0
    return [z[..., stop : (stop := stop + leaf.shape[-1])] for leaf in batch.z0]


def _compute_jacobian(batch, z):
    directions = 1j * _COMPLEX_STEP * np.eye(z.shape[-1])[:, None]
    return np.moveaxis(apply_transition(batch, z + directions).imag, 0, -1) / _COMPLEX_STEP


def _solve_fixed_point(matrix, vector):
    """The solution of `x = matrix x + vector`, or NaN if `I - matrix` is singular."""
    system = np.eye(vector.shape[-1]) - matrix
    system[~np.isfinite(np.linalg.slogdet(system).logabsdet)] = np.nan
    return np.linalg.solve(system, vector[..., None])[..., 0]


def _find_picard_limit(batch, z0):
    z, active = z0.copy(), np.arange(len(z0))
    for _ in range(_MAX_PICARD_STEPS // _STEPS_PER_CHECK):
        parameters = {name: value[active] for name, value in batch.parameters.items()}
        leaves = _split(batch, z[active])
        for _ in range(_STEPS_PER_CHECK):
            leaves = batch.problem_class.transition(np, parameters, *leaves)
        z[active] = np.concatenate(leaves, -1)
        value = apply_transition(batch, z[active], parameters)
        active = active[compute_relative_error(batch, z[active], value) > 1e-11]
        if not active.size:
            break
    root = refine_root(batch, z)
    eigenvalues = np.linalg.eigvals(np.nan_to_num(_compute_jacobian(batch, root)))
    is_limit = (compute_relative_error(batch, z, root) < 1e-4) & (np.abs(eigenvalues).max(-1) < 1)
    return np.where(is_limit[:, None], root, np.nan)


def _count_picard_steps(batch, step, z, root):
    counts = {dtype: np.full(len(z), np.inf) for dtype in TOLERANCES}
    for index in range(STEP_LIMIT + 1):
        value = step(z)
        error = compute_relative_error(batch, z, np.stack([root, value])).max(0)
        for dtype, tolerance in TOLERANCES.items():
            counts[dtype][np.isinf(counts[dtype]) & (error <= tolerance)] = index
        if not (np.isinf(counts["float64"]) & np.isfinite(root).all(-1)).any():
            break
        z = value
    return counts
