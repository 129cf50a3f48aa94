"""Seeded generators of fixed-point problems.

A transition is `transition(xp, p, *leaves) -> leaves`, for `xp` in `numpy` and `jax.numpy`. It
accepts leading batch axes, and is analytic between its kinks so that the oracle can take
complex-step derivatives. A scalar parameter has shape `(1,)`. A generator is
`generate(rng, variant) -> (parameters, z0)` for one map.
"""

import dataclasses
import zlib
from collections.abc import Callable

import numpy as np
import scipy.linalg

MAPS_PER_CLASS = 72
STATE_SIZE = 16


@dataclasses.dataclass(frozen=True)
class ProblemClass:
    """Maps of one formula and one shape.

    Attributes:
        variants: The values of the generator's `variant`, used in rotation.
        differentiated: The parameters with respect to which the gradient is taken.
        has_root: False if the maps provably have no fixed point.
        has_unique_root: False if the limit of Picard iteration can depend on `z0`.
        is_piecewise_linear: Whether the Jacobian is constant between kinks.
    """

    transition: Callable
    generate: Callable
    variants: tuple
    differentiated: tuple[str, ...]
    has_root: bool = True
    has_unique_root: bool = True
    is_piecewise_linear: bool = False


@dataclasses.dataclass(frozen=True)
class ProblemBatch:
    """Maps stacked on axis 0, as float64 arrays whose values are exact in float32.

    Attributes:
        loss_weights: The loss is the inner product of these and the root.
    """

    problem_class: ProblemClass
    variants: list
    parameters: dict[str, np.ndarray]
    z0: tuple[np.ndarray, ...]
    loss_weights: tuple[np.ndarray, ...]


def generate_batch(name, seed=0):
    problem_class = PROBLEM_CLASSES[name]
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    variants = [
        problem_class.variants[index % len(problem_class.variants)]
        for index in range(MAPS_PER_CLASS)
    ]
    maps, starts = zip(*(problem_class.generate(rng, variant) for variant in variants), strict=True)
    parameters = {key: _stack_rounded([p[key] for p in maps]) for key in maps[0]}
    z0 = tuple(_stack_rounded(leaves) for leaves in zip(*starts, strict=True))
    # Dividing by a leaf's scale gives every leaf a comparable contribution to the gradient.
    scales = parameters.get("leaf_scales", np.ones((MAPS_PER_CLASS, len(z0))))
    loss_weights = tuple(
        _stack_rounded(rng.normal(size=leaf.shape) / scales[:, index, None])
        for index, leaf in enumerate(z0)
    )
    return ProblemBatch(problem_class, variants, parameters, z0, loss_weights)


def _stack_rounded(values):
    return np.stack([np.atleast_1d(value) for value in values]).astype(np.float32).astype(float)


def _sample_log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def _sample_sign(rng, size=None):
    return rng.choice([-1.0, 1.0], size)


def _sample_similar_matrix(rng, matrix):
    """`Q matrix Q^T` for a random orthogonal `Q`."""
    basis = np.linalg.qr(rng.normal(size=matrix.shape)).Q
    return basis @ matrix @ basis.T


def _sample_matrix_with_norm(rng, norm, size=STATE_SIZE):
    matrix = rng.normal(size=(size, size))
    return norm * matrix / np.linalg.norm(matrix, 2)


def _build_rotations(radii, angles):
    blocks = [[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in angles]
    return scipy.linalg.block_diag(*(radii[:, None, None] * np.array(blocks)))


def _multiply(xp, matrix, vector):
    return xp.einsum("...ij,...j->...i", matrix, vector)


def _apply_relu(xp, x):
    return xp.where(x.real > 0, x, 0)


def _compute_logsumexp(xp, x, axis):
    shift = x.real.max(axis, keepdims=True)
    return xp.log(xp.exp(x - shift).sum(axis, keepdims=True)) + shift


def _get_neighbors(xp, u):
    """The left and right neighbors on a grid with zero boundary values."""
    zero = xp.zeros_like(u[..., :1])
    return xp.concatenate([zero, u[..., :-1]], -1), xp.concatenate([u[..., 1:], zero], -1)


def apply_mean_field(xp, p, magnetization):
    return (xp.tanh(p["coupling"] * magnetization + p["field"]),)


def generate_mean_field(rng, variant):
    """Two attracting roots, with `z0` near the repelling root between them or far outside."""
    excess = _sample_log_uniform(rng, 3e-3, 1)
    # The map is bistable for fields below about 2/3 excess^1.5.
    field = 0.0 if variant == "symmetric" else rng.uniform(-0.35, 0.35) * excess**1.5
    distance = rng.uniform(1, 5) if variant == "distant" else _sample_log_uniform(rng, 1e-4, 0.3)
    z0 = -field / excess + _sample_sign(rng) * distance
    return {"coupling": 1 + excess, "field": field}, (z0,)


def apply_tanh_network(xp, p, z):
    return (xp.tanh(_multiply(xp, p["weight"], z) + p["bias"]),)


def generate_tanh_network(rng, variant):
    """A spectral radius above 1 at the origin: several roots, and sometimes a limit cycle."""
    weight = rng.normal(size=(STATE_SIZE, STATE_SIZE))
    if variant == "symmetric":
        weight = weight + weight.T
    elif variant == "positive_definite":
        weight = _sample_similar_matrix(rng, np.diag(rng.uniform(0.3, 1, STATE_SIZE)))
    weight *= rng.uniform(1.1, 1.4) / np.abs(np.linalg.eigvals(weight)).max()
    bias = _sample_log_uniform(rng, 1e-3, 0.1) * rng.normal(size=STATE_SIZE)
    z0 = _sample_log_uniform(rng, 1e-2, 1) * rng.normal(size=STATE_SIZE)
    return {"weight": weight, "bias": bias}, (z0,)


def apply_mixture_em(xp, p, weights, means, variances):
    """An EM step for a Gaussian mixture. Weak priors keep weights and variances positive."""
    data = p["data"][..., None, :]
    squares = (data - means[..., None]) ** 2 / variances[..., None]
    logits = (xp.log(weights) - xp.log(variances) / 2)[..., None] - squares / 2
    responsibilities = xp.exp(logits - _compute_logsumexp(xp, logits, -2))
    counts = responsibilities.sum(-1) + 0.5
    means = (responsibilities * data).sum(-1) / counts
    scatter = (responsibilities * (data - means[..., None]) ** 2).sum(-1)
    return counts / counts.sum(-1, keepdims=True), means, (scatter + 0.25) / counts


def generate_mixture_em(rng, variant):
    centers = rng.uniform(1.5, 4) * np.array([-1, 0, 1.2]) + rng.normal()
    data = rng.choice(centers, 48) + rng.normal(size=48)
    if variant == "near_saddle":
        means = data.mean() + _sample_log_uniform(rng, 0.02, 0.3) * rng.normal(size=3)
    else:
        means = rng.choice(data, 3, replace=False)
    return {"data": data}, (np.full(3, 1 / 3), means, np.full(3, data.var()))


def apply_sinkhorn(xp, p, potential):
    """A log-domain Sinkhorn sweep. Subtracting the mean fixes the gauge and isolates the root."""
    epsilon = p["epsilon"][..., None]
    log_a, log_b = (p[key] - _compute_logsumexp(xp, p[key], -1) for key in ("log_a", "log_b"))
    scores = (potential[..., None, :] - p["cost"]) / epsilon + log_b[..., None, :]
    row_potential = -epsilon * _compute_logsumexp(xp, scores, -1)
    scores = (row_potential - p["cost"]) / epsilon + log_a[..., None]
    potential = (-epsilon * _compute_logsumexp(xp, scores, -2))[..., 0, :]
    return (potential - potential.mean(-1, keepdims=True),)


def generate_sinkhorn(rng, epsilon):
    sources, targets = rng.uniform(size=(2, 8, 2))
    cost = ((sources[:, None] - targets) ** 2).sum(-1)
    log_a, log_b = 0.5 * rng.normal(size=(2, 8))
    return {"cost": cost, "log_a": log_a, "log_b": log_b, "epsilon": epsilon}, (np.zeros(8),)


def apply_bratu_sweep(xp, p, u):
    """A Jacobi sweep for `-u'' = source exp(u)` on the grid points where `mask` is 1."""
    left, right = _get_neighbors(xp, u)
    return (p["mask"] * (left + right + p["spacing"] ** 2 * p["source"] * xp.exp(u)) / 2,)


def generate_bratu(rng, point_count):
    """Below the fold at `source = 3.51`: an attracting lower and a repelling upper solution."""
    mask = np.arange(48) < point_count
    source = np.full(48, 3.45 - _sample_log_uniform(rng, 0.05, 3))
    return {"mask": mask, "spacing": 1 / (point_count + 1), "source": source}, (np.zeros(48),)


def apply_convection_diffusion_sweep(xp, p, u):
    """A Jacobi sweep with central differences; `peclet` is the cell Peclet number."""
    left, right = _get_neighbors(xp, u)
    return ((left + right) / 2 + p["peclet"] * (left - right) / 4 + p["source"],)


def generate_convection_diffusion(rng, peclet):
    parameters = {"peclet": peclet * rng.uniform(0.8, 1.2), "source": rng.normal(0.5, 1, 32)}
    return parameters, (rng.choice([0, 10]) * rng.normal(size=32),)


def apply_h_equation(xp, p, h):
    """Chandrasekhar's H-equation by the midpoint rule."""
    return (1 / (1 - p["albedo"] * _multiply(xp, p["kernel"], h)),)


def generate_h_equation(rng, absorption):
    """The physical root and a repelling one merge at `albedo = 1`."""
    nodes = (np.arange(STATE_SIZE) + 0.5) / STATE_SIZE
    kernel = nodes[:, None] / (nodes[:, None] + nodes) / (2 * STATE_SIZE)
    albedo = np.full(STATE_SIZE, 1 - absorption * rng.uniform(0.5, 1.5))
    return {"kernel": kernel, "albedo": albedo}, (np.full(STATE_SIZE, rng.uniform(0, 1.2)),)


def apply_mixed_scales(xp, p, *leaves):
    """A damped contraction in the variables `leaf / scale`, with one damping factor per leaf."""
    scales = xp.repeat(p["leaf_scales"], 4, -1)
    y = xp.concatenate(leaves, -1) / scales
    update = xp.tanh(_multiply(xp, p["weight"], y)) + p["bias"] - y
    return tuple(xp.split(scales * (y + xp.repeat(p["damping"], 4, -1) * update), 3, -1))


def generate_mixed_scales(rng, variant):
    scales = _sample_log_uniform(rng, [1e-8, 0.1, 1e3], [1e-2, 10, 1e8])
    damping = rng.uniform(0.5, 1, 3)
    damping[2 if variant == "slow_large_leaf" else 0] = _sample_log_uniform(rng, 5e-3, 0.2)
    weight = _sample_matrix_with_norm(rng, 0.9, 12)
    if variant == "uncoupled":
        weight *= np.kron(np.eye(3), np.ones((4, 4)))
    parameters = {"leaf_scales": scales, "damping": damping, "weight": weight}
    z0 = rng.choice([0, 1]) * scales[:, None] * rng.normal(size=(3, 4))
    return parameters | {"bias": rng.normal(size=12)}, tuple(z0)


def apply_rootless_map(xp, p, z):
    """Periodic diffusion conserves `sum(z)` and `source` is positive, so no root exists."""
    offset = z - p["center"]
    source = p["drift"] + p["curvature"] * offset * offset + p["ripple"] * (1 + xp.sin(z))
    source = source + p["bump"] / (1 + offset * offset)
    return (z + (p["diffusivity"] * (xp.roll(z, 1, -1) - 2 * z + xp.roll(z, -1, -1)) + source),)


def generate_rootless_map(rng, variant):
    p = dict.fromkeys(("curvature", "ripple", "bump"), 0.0)
    p |= {"center": rng.uniform(0.5, 2), "diffusivity": rng.uniform(0.05, 0.4)}
    drift, z0 = _sample_log_uniform(rng, 1e-3, 10), rng.normal(size=8)
    if variant == "offset_drift":
        # Near or below the float32 tolerance relative to z, but at least 30 units of roundoff.
        drift, z0 = _sample_log_uniform(rng, 2e-3, 0.1), 300 + 0.01 * z0
    elif variant == "saddle_node_ghost":
        drift, z0 = _sample_log_uniform(rng, 1e-5, 1e-2), p["center"] - 0.5 + 0.05 * z0
        p["curvature"] = rng.uniform(0.05, 0.5)
    elif variant == "rippled_drift":
        drift, p["ripple"] = _sample_log_uniform(rng, 1e-3, 0.1), rng.uniform(0.1, 0.4)
    elif variant == "vanishing_drift":
        drift, p["bump"] = 0.0, _sample_log_uniform(rng, 0.1, 2)
    return p | {"drift": drift * rng.uniform(0.5, 1.5, 8)}, (z0,)


def apply_semilinear_map(xp, p, z):
    return (_multiply(xp, p["matrix"], z) + p["gain"] * xp.tanh(z) + p["bias"],)


def _generate_semilinear_map(rng, matrix, gain=0.0):
    bias, z0 = rng.normal(size=(2, STATE_SIZE))
    parameters = {"matrix": _sample_similar_matrix(rng, matrix), "gain": gain, "bias": bias}
    return parameters, (rng.choice([0, 1]) * z0,)


def generate_non_normal(rng, variant):
    """A spectral radius below 1, with `|(I - J)^-1|` raised to up to 1000 by the Schur form."""
    if variant == "jordan":
        diagonal, upper = rng.uniform(0.3, 0.9) * np.eye(STATE_SIZE), np.eye(STATE_SIZE, k=1)
    else:
        diagonal = np.diag(rng.uniform(-0.9, 0.9, STATE_SIZE))
        upper = np.triu(rng.normal(size=diagonal.shape), 1)
    inverse_norm, matrix = _sample_log_uniform(rng, 30, 1000), diagonal + 0.01 * upper
    while np.linalg.norm(np.eye(STATE_SIZE) - matrix, -2) > 1 / inverse_norm:
        matrix = diagonal + 1.05 * (matrix - diagonal)
    return _generate_semilinear_map(rng, matrix)


def generate_ill_conditioned(rng, variant):
    gap = _sample_log_uniform(rng, 1e-4, 0.1)
    if variant == "dense_spectrum":
        eigenvalues = 1 - np.geomspace(gap, 1, STATE_SIZE)
    else:
        eigenvalues = rng.uniform(-0.5, 0.5, STATE_SIZE)
        eigenvalues[:2] = 1 - gap, (gap - 1 if variant == "both_signs" else 0)
    parameters, z0 = _generate_semilinear_map(rng, np.diag(eigenvalues))
    if variant == "hidden_slow_mode":
        # A root of size 1: the slow mode contributes only `gap` to the initial residual.
        parameters["bias"] -= parameters["matrix"] @ parameters["bias"]
    return parameters, z0


def generate_rotation(rng, variant):
    count = STATE_SIZE // 2
    radii = np.full(count, 1 - _sample_log_uniform(rng, 1e-3, 0.2))
    angles = rng.uniform(0, 0.2 if variant == "small_angles" else np.pi, count)
    if variant == "single_pair":
        radii[1:] *= rng.uniform(0, 0.7, count - 1)
    return _generate_semilinear_map(rng, _build_rotations(radii, angles))


def generate_picard_divergent(rng, variant):
    """One repelling root: `|gain|` is below the least singular value of `I - matrix`."""
    count, magnitudes = STATE_SIZE // 2, 1 + _sample_log_uniform(rng, 0.1, 3, STATE_SIZE)
    if variant == "two_cycle":
        # Here the root is unique because `z - f(z)` is strongly monotone.
        matrix = np.diag(rng.uniform(-0.3, 0.3, STATE_SIZE))
        return _generate_semilinear_map(rng, matrix, -rng.uniform(1.5, 4))
    matrix = {
        "expanding": np.diag(magnitudes),
        "oscillating": np.diag(-magnitudes),
        "saddle": np.diag(np.r_[magnitudes[:2], rng.uniform(-0.8, 0.8, STATE_SIZE - 2)]),
        "spiral": _build_rotations(magnitudes[:count], rng.uniform(0.2, np.pi, count)),
    }[variant]
    return _generate_semilinear_map(rng, matrix, rng.choice([0, 0.04]))


def apply_threshold_network(xp, p, z):
    """Soft thresholding if `negative_slope` is 1, and a shifted ReLU if it is 0."""
    x = _multiply(xp, p["weight"], z) + p["bias"]
    negative_part = _apply_relu(xp, -x - p["threshold"])
    return (_apply_relu(xp, x - p["threshold"]) - p["negative_slope"] * negative_part,)


def generate_threshold_network(rng, variant):
    if variant == "relu":
        weight = _sample_matrix_with_norm(rng, rng.uniform(0.8, 0.999))
        bias, threshold = rng.normal(0.3, 1, STATE_SIZE), 0.0
    else:
        # A proximal gradient step for the lasso, or for nonnegative least squares.
        design = rng.normal(size=(rng.choice([12, 20]) if variant == "lasso" else 24, STATE_SIZE))
        design /= np.linalg.norm(design, 2)
        weight = np.eye(STATE_SIZE) - design.T @ design
        bias = design.T @ design @ rng.normal(0.5, 1, STATE_SIZE)
        threshold = _sample_log_uniform(rng, 3e-3, 0.3) * bias.max() * (variant == "lasso")
    parameters = {"weight": weight, "bias": bias, "threshold": threshold}
    return parameters | {"negative_slope": variant == "lasso"}, (np.zeros(STATE_SIZE),)


def apply_bellman_operator(xp, p, values):
    expected = _multiply(xp, p["transitions"], values)
    first, second, third = xp.split(p["rewards"] + p["discount"] * expected, 3, -1)
    best = xp.where(first.real > second.real, first, second)
    return (xp.where(best.real > third.real, best, third),)


def generate_decision_process(rng, discount):
    transitions = rng.dirichlet(np.full(12, rng.choice([0.03, 0.3])), 3 * 12)
    parameters = {"transitions": transitions, "rewards": rng.normal(size=3 * 12)}
    return parameters | {"discount": discount}, (np.zeros(12),)


def apply_slow_relaxation(xp, p, z):
    y = z - p["offset"]
    return (z + p["damping"] * (apply_semilinear_map(xp, p, y)[0] - y),)


def generate_warm_start(rng, variant):
    """`z0` is so close to a slow root that its residual is often below the tolerance."""
    offset, gain = (300.0, 0.0) if variant == "offset" else (0.0, 0.3)
    matrix, root = _sample_matrix_with_norm(rng, 0.4), rng.normal(size=STATE_SIZE)
    damping = np.full(STATE_SIZE, _sample_log_uniform(rng, 2e-4, 0.1))
    if variant == "two_rates":
        damping[4:] = 1
    parameters = {"matrix": matrix, "gain": gain, "offset": offset, "damping": damping}
    bias = root - matrix @ root - gain * np.tanh(root)
    error = _sample_log_uniform(rng, 1e-5, 0.1) * max(offset, 1) * rng.normal(size=STATE_SIZE)
    return parameters | {"bias": bias}, (offset + root + error,)


PROBLEM_CLASSES = {
    "mean_field": ProblemClass(
        apply_mean_field,
        generate_mean_field,
        ("symmetric", "biased", "distant"),
        ("coupling", "field"),
        has_unique_root=False,
    ),
    "tanh_network": ProblemClass(
        apply_tanh_network,
        generate_tanh_network,
        ("symmetric", "positive_definite", "nonsymmetric"),
        ("weight", "bias"),
        has_unique_root=False,
    ),
    "mixture_em": ProblemClass(
        apply_mixture_em,
        generate_mixture_em,
        ("near_saddle", "data_points"),
        ("data",),
        has_unique_root=False,
    ),
    "sinkhorn": ProblemClass(
        apply_sinkhorn,
        generate_sinkhorn,
        (0.3, 0.1, 0.03, 0.01, 0.003, 0.001),
        ("cost", "log_a", "log_b"),
    ),
    "bratu": ProblemClass(
        apply_bratu_sweep, generate_bratu, (8, 16, 24, 48), ("source",), has_unique_root=False
    ),
    "convection_diffusion": ProblemClass(
        apply_convection_diffusion_sweep,
        generate_convection_diffusion,
        (0.01, 0.1, 0.3, 1.0, 1.6, 2.0),
        ("source",),
    ),
    "h_equation": ProblemClass(
        apply_h_equation,
        generate_h_equation,
        (0.3, 0.1, 0.01, 1e-3, 1e-4),
        ("albedo",),
        has_unique_root=False,
    ),
    "mixed_scales": ProblemClass(
        apply_mixed_scales,
        generate_mixed_scales,
        ("slow_small_leaf", "slow_large_leaf", "uncoupled"),
        ("weight", "bias"),
    ),
    "no_root": ProblemClass(
        apply_rootless_map,
        generate_rootless_map,
        ("drift", "offset_drift", "saddle_node_ghost", "rippled_drift", "vanishing_drift"),
        ("drift",),
        has_root=False,
    ),
    "non_normal": ProblemClass(
        apply_semilinear_map, generate_non_normal, ("jordan", "triangular"), ("matrix", "bias")
    ),
    "ill_conditioned": ProblemClass(
        apply_semilinear_map,
        generate_ill_conditioned,
        ("dense_spectrum", "single_slow_mode", "hidden_slow_mode", "both_signs"),
        ("matrix", "bias"),
    ),
    "rotation": ProblemClass(
        apply_semilinear_map,
        generate_rotation,
        ("all_angles", "small_angles", "single_pair"),
        ("matrix", "bias"),
    ),
    "picard_divergent": ProblemClass(
        apply_semilinear_map,
        generate_picard_divergent,
        ("expanding", "oscillating", "saddle", "spiral", "two_cycle"),
        ("matrix", "bias"),
    ),
    "threshold_network": ProblemClass(
        apply_threshold_network,
        generate_threshold_network,
        ("relu", "lasso", "nonnegative_least_squares"),
        ("weight", "bias"),
        is_piecewise_linear=True,
    ),
    "value_iteration": ProblemClass(
        apply_bellman_operator,
        generate_decision_process,
        (0.9, 0.97, 0.99, 0.999),
        ("rewards",),
        is_piecewise_linear=True,
    ),
    "warm_start": ProblemClass(
        apply_slow_relaxation, generate_warm_start, ("uniform", "two_rates", "offset"), ("bias",)
    ),
}
