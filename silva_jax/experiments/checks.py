"""The checks that a family passes before its results count as evidence."""

import dataclasses
import tempfile
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from silva_jax.diagnostics.comparison import probe_loss
from silva_jax.diagnostics.jacobian import flatten, full_jacobian
from silva_jax.experiments.checkpoints import load_model, save_model
from silva_jax.nn.precision import cast_floats
from silva_jax.solvers.recording import Solve, record_solves
from silva_jax.solvers.space import State
from silva_jax.solvers.tracing import retracing_jit

_ROOT_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 1e-2
_STEP = 1e-6
_DENSE = 2048
_EXACT_MODES = ("implicit", "implicit_jvp", "unrolled")


@dataclasses.dataclass(frozen=True)
class FamilyChecks:
    """Each check's verdict, and the reason for each that failed."""

    checks: dict[str, bool]
    problems: dict[str, str]

    @property
    def passed(self) -> bool:
        return not self.problems


def check_silva_family(
    model: Any,
    *inputs: Any,
    invariant: Callable[[State], ArrayLike] | None = None,
    reference: Callable[..., Any] | None = None,
) -> FamilyChecks:
    """Check any module that calls `solve_equilibrium`, on inputs that give it a small state.

    - `shape`: every transition keeps its state's structure, shapes and dtypes.
    - `invariant`: every root, and its image, is finite and satisfies `invariant`.
    - `residual`: every solve converges.
    - `gradient`: gradients are finite and, if meant to be exact, match float64 differences.
    - `reference`: the output matches `reference(*inputs)`, or without one, every root matches a
      float64 Newton solve, which is dense up to 2048 entries.
    - `conditioning`: the output depends on the inputs.
    - `deterministic`: a second call gives the same output.
    - `serialization`: so does the model after `save_model` and `load_model`.

    A model with `has_root = False` has no residual to check, and no reference unless given one.
    """
    try:
        output, solves, gradient = _run(model, inputs)
        if not solves and getattr(model, "has_root", True):
            raise ValueError("The model made no solve outside a jit or vmap of its own.")
    except (ValueError, TypeError) as error:
        return FamilyChecks({"shape": False}, {"shape": str(error)})

    def same_output(model: Any, inputs: tuple) -> bool:
        return bool(eqx.tree_equal(_run(model, inputs)[0], output))

    tests: dict[str, Callable[[], str | None]] = {
        "shape": lambda: None,  # The solver has just refused any transition that breaks it.
        "invariant": lambda: _check_invariant(solves, invariant),
        "residual": lambda: _check_residuals(solves),
        "gradient": lambda: _check_gradient(model, inputs, solves, gradient),
        "reference": lambda: (
            _check_roots(solves) if reference is None else _mismatch(output, reference(*inputs))
        ),
        "conditioning": lambda: "The inputs have no effect." * same_output(model, _altered(inputs)),
        "deterministic": lambda: "Two calls disagree." * (not same_output(model, inputs)),
        "serialization": lambda: (
            "It reloads changed." * (not same_output(_reloaded(model), inputs))
        ),
    }
    if not solves:
        del tests["residual"]
        if reference is None:
            del tests["reference"]
    problems = {}
    for name, test in tests.items():
        try:
            problem = test()
        except (ValueError, TypeError) as error:
            problem = f"The check could not run: {error}"
        if problem:
            problems[name] = problem
    return FamilyChecks({name: name not in problems for name in tests}, problems)


@retracing_jit
def _run(model: Any, inputs: tuple) -> tuple[Any, list[Solve], Any]:
    def loss(model: Any) -> tuple[Array, Any]:
        with record_solves(quiet=True) as solves:
            output = model(*inputs)
        return probe_loss(output), (output, solves)

    gradient, (output, solves) = eqx.filter_grad(loss, has_aux=True)(model)
    return output, solves, gradient


@retracing_jit
def _loss(model: Any, inputs: tuple) -> Array:
    # Differences of a loose solve would measure the slope of its error too.
    with record_solves(quiet=True, precise=True):
        return probe_loss(model(*inputs))


@retracing_jit
def _image(f: Callable[[State], State], z: State) -> State:
    return f(z)


def _is_finite(tree: Any) -> bool:
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


def _check_invariant(solves: list[Solve], invariant: Callable | None) -> str | None:
    for index, (transition, result, _) in enumerate(solves):
        for state in (result.z, _image(transition, result.z)):
            if not _is_finite(state) or (invariant is not None and not np.all(invariant(state))):
                return f"Solve {index} ends at a state that is not finite or breaks the invariant."
    return None


def _check_residuals(solves: list[Solve]) -> str | None:
    for index, (_, result, _) in enumerate(solves):
        if np.any(result.status):
            return f"Solve {index} did not converge: residual {np.max(result.residual):.3g}."
    return None


def _check_gradient(model: Any, inputs: tuple, solves: list[Solve], gradient: Any) -> str | None:
    if not _is_finite(gradient):
        return "The gradient is not finite."
    if any(solve.config.backward_mode not in _EXACT_MODES for solve in solves):
        return None
    slopes, structure = jax.tree.flatten(jax.device_get(gradient))
    size, random = np.sqrt(sum(np.sum(np.abs(g) ** 2) for g in slopes)), np.random.default_rng(0)
    with jax.enable_x64():
        model, inputs = cast_floats((model, inputs), jnp.float64)
        # A tiny weight gets a tiny step, which would otherwise cross the kink of an absolute value.
        weights = jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))
        reaches = [np.where(w == 0, 1, np.minimum(1e3 * np.abs(w), 1)) for w in weights]
        for _ in range(3):
            direction = [reach * random.normal(size=reach.shape) for reach in reaches]
            moves = (structure.unflatten([s * d for d in direction]) for s in (_STEP, -_STEP))  # type: ignore[attr-defined]
            ahead, behind = (float(_loss(eqx.apply_updates(model, move), inputs)) for move in moves)
            expected = (ahead - behind) / (2 * _STEP)
            found = sum(np.sum(g.real * d) for g, d in zip(slopes, direction, strict=True))
            if not abs(found - expected) <= _GRADIENT_TOLERANCE * size + 1e-6:
                return f"A derivative is {found:.4g}, but finite differences give {expected:.4g}."
    return None


@retracing_jit
def _newton_step(f: Callable[[State], State], z: State) -> tuple[Array, Array]:
    flat, vector = flatten(f, z)
    if vector.size <= _DENSE:
        system = jnp.eye(vector.size) - full_jacobian(f, z)
        return vector, vector + jnp.linalg.solve(system, flat(vector) - vector)
    value, jacobian = jax.linearize(flat, vector)
    step, _ = jax.scipy.sparse.linalg.gmres(lambda v: v - jacobian(v), value - vector, maxiter=20)
    return vector, vector + step


def _check_roots(solves: list[Solve]) -> str | None:
    """So near a root, one Newton step lands on it."""
    for transition, result, _ in solves:
        with jax.enable_x64():
            precise = cast_floats((transition, result.z), jnp.float64)
            z, root = jax.device_get(_newton_step(*precise))
        if problem := _mismatch(z, root):
            return problem
    return None


def _mismatch(found: Any, expected: Any) -> str | None:
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if np.shape(ours) != np.shape(theirs):
            return f"The reference has shape {np.shape(theirs)}, not {np.shape(ours)}."
        error, size = (np.linalg.norm(np.ravel(x)) for x in (np.subtract(ours, theirs), theirs))
        if not error <= _ROOT_TOLERANCE * size + 1e-12:
            return f"The result is {error:.3g} from a reference of size {size:.3g}."
    return None


def _altered(inputs: tuple) -> tuple:
    """Other float inputs; if there are none, other integers."""
    has_floats = any(map(eqx.is_inexact_array, jax.tree.leaves(inputs)))

    def alter(x: Any) -> Any:
        if eqx.is_inexact_array(x):
            return x / 2 + 0.25
        return jnp.roll(x, 1) if eqx.is_array(x) and not has_floats else x

    return jax.tree.map(alter, inputs)


def _reloaded(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, model)
        blank = jax.tree.map(lambda x: np.zeros_like(x) if eqx.is_array(x) else x, model)
        return load_model(folder, like=blank)
