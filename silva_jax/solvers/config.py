"""`SolverConfig` validates the solver options and constructs the `Method` and the `Gradient`."""

import dataclasses
import numbers
from collections.abc import Collection, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx

from silva_jax.arguments import check_choice, check_count
from silva_jax.solvers.adjoint import AdjointSolver
from silva_jax.solvers.failure import FailurePolicy
from silva_jax.solvers.gradients import Gradient, Implicit, Series, Shine, Unrolled
from silva_jax.solvers.method import Method
from silva_jax.solvers.methods.auto import Auto
from silva_jax.solvers.methods.external import LineaxMethod, OptimistixMethod
from silva_jax.solvers.methods.krylov import RestartedGMRES
from silva_jax.solvers.methods.newton import NewtonKrylov
from silva_jax.solvers.methods.picard import Picard
from silva_jax.solvers.methods.secant import Anderson, Broyden
from silva_jax.solvers.problem import (
    Problem,
    Scalar,
    Tolerance,
    get_default_tolerance,
    make_tolerance,
)
from silva_jax.solvers.space import State, get_epsilon

BackwardMode = Literal["implicit", "implicit_jvp", "unrolled", "phantom", "jfb", "neumann", "shine"]

DEFAULT_MAX_ITER = 2000

_METHODS: dict[str, Any] = {m.name: m for m in (Auto, Picard, Anderson, Broyden, NewtonKrylov)}
_BACKWARD_METHODS = _METHODS | {"gmres": RestartedGMRES}
_OPTIMISTIX_SOLVERS = (optx.AbstractRootFinder, optx.AbstractFixedPointSolver)
_IMPLICIT = ("implicit", "implicit_jvp")
_MODES_BY_OPTION = {
    "backward_solver": _IMPLICIT,
    "backward_tol": _IMPLICIT,
    "backward_max_iter": _IMPLICIT,
    "phantom_steps": ("phantom",),
    "phantom_tau": ("phantom",),
    "neumann_terms": ("neumann",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolverConfig:
    """How to find a root and how to differentiate it. An option that would be ignored is an error.

    Attributes:
        solver: `"auto"`, `"picard"`, `"anderson"`, `"broyden"`, `"newton"`, or an optimistix root
            finder or fixed-point solver.
        max_iter: A budget of steps; exhausting it warns. Without one the limit is 2000 steps,
            and reaching it raises.
        tol: The bound on the residual and on the estimated error. By default 1e-5 in float32 and
            1e-10 in float64.
        stop_mode: `"relative"` bounds `|f(z) - z| / |f(z)|` in every leaf, and `"absolute"`
            bounds `|f(z) - z|`.
        alpha: The damping in `z + alpha (f(z) - z)`. By default 1.
        history: The steps that Anderson (by default 5) or Broyden (10) stores.
        anderson_batch_dims: How many leading axes index samples that converge each by its own
            measure, under every method.
        indexing: The steps after which to keep the state, as `result.states`.
        backward_mode: `"implicit"` is exact, for reverse mode, and `"implicit_jvp"` for forward
            mode too. `"unrolled"` differentiates the steps. `"phantom"`, `"jfb"`, `"neumann"` and
            `"shine"` are approximations.
        backward_solver: `"auto"`, `"gmres"`, any value of `solver`, or a lineax solver.
        backward_tol: The relative tolerance of the backward solve. By default it follows `tol`.
        backward_max_iter: A budget of steps for the backward solve.
        phantom_steps: The damped steps of the phantom gradient. By default 5.
        phantom_tau: Their damping. By default 0.5.
        neumann_terms: The terms of the Neumann series. By default 5.
        on_failure: `"raise"`, `"warn"` or `"ignore"`, for both solves, budget or not.
    """

    solver: str | optx.AbstractRootFinder | optx.AbstractFixedPointSolver = "auto"
    max_iter: int | None = None
    tol: float | None = None
    stop_mode: Literal["relative", "absolute"] = "relative"
    alpha: float | None = None
    history: int | None = None
    anderson_batch_dims: int = 0
    indexing: Sequence[int] = ()
    backward_mode: BackwardMode = "implicit"
    backward_solver: str | lx.AbstractLinearSolver | optx.AbstractIterativeSolver = "auto"
    backward_tol: float | None = None
    backward_max_iter: int | None = None
    phantom_steps: int | None = None
    phantom_tau: float | None = None
    neumann_terms: int | None = None
    on_failure: Literal["raise", "warn", "ignore"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "indexing", tuple(self.indexing))
        self._check_choices()
        self._check_numbers()
        self._reject_ignored_options()

    @property
    def step_limit(self) -> int:
        return self.max_iter or DEFAULT_MAX_ITER

    @property
    def policy(self) -> FailurePolicy:
        return FailurePolicy(self.on_failure, self.max_iter is not None, backward=False)

    def build_method(self) -> Method:
        is_shine = (self.solver, self.backward_mode) == ("auto", "shine")
        return self._build_method("broyden" if is_shine else self.solver)

    def build_tolerance(self, state: State, tol: Scalar | None = None) -> Tolerance:
        """The forward tolerance. `tol`, which may be traced, replaces `self.tol`."""
        tolerance = _get_solver_tolerance(self.solver, state)
        tol = self.tol if tol is None else tol
        if self.stop_mode == "absolute":
            atol = max(tolerance.rtols) if tol is None else tol
            return Tolerance((0.0,) * len(tolerance.rtols), atol, is_absolute=True)
        return tolerance if tol is None else make_tolerance(state, tol)

    def build_gradient(self, problem: Problem, tol: Scalar | None = None) -> Gradient:
        """The gradient rule for `problem`. `tol`, which may be traced, replaces `self.tol`."""
        match self.backward_mode:
            case "phantom":
                return Series(self.phantom_steps or 5, self.phantom_tau or 0.5)
            case "neumann":
                return Series(self.neumann_terms or 5)
            case "jfb":
                return Series(1)
            case "shine":
                return Shine()
        tol, z0 = self.tol if tol is None else tol, problem.z0
        if self.backward_tol is not None:
            tolerance = make_tolerance(z0, self.backward_tol)
        elif (
            tol is None or self.stop_mode == "absolute" or isinstance(self.backward_solver, Method)
        ):
            tolerance = _get_solver_tolerance(self.backward_solver, z0)
        else:
            rtols = (jnp.maximum(tol, _get_min_tolerance(x)) for x in jax.tree.leaves(z0))
            tolerance = Tolerance(tuple(rtols))
        solver = AdjointSolver(
            self._build_method(self.backward_solver),
            tolerance,
            self.backward_max_iter or DEFAULT_MAX_ITER,
            FailurePolicy(self.on_failure, self.backward_max_iter is not None, backward=True),
            problem.space,
            problem.known,
        )
        if self.backward_mode == "unrolled":
            return Unrolled(solver)
        return Implicit(solver, forward_mode=self.backward_mode == "implicit_jvp")

    def _build_method(self, solver: Any) -> Method:
        if isinstance(solver, Method):
            return solver
        if not isinstance(solver, str):
            is_lineax = isinstance(solver, lx.AbstractLinearSolver)
            return (LineaxMethod if is_lineax else OptimistixMethod)(solver=solver)
        options = {name: getattr(self, name) for name in ("alpha", "history")}
        names = _get_option_names(solver)
        given = {k: v for k, v in options.items() if v is not None and k in names}
        return _BACKWARD_METHODS[solver](**given)

    def _check_choices(self) -> None:
        if not isinstance(self.solver, _OPTIMISTIX_SOLVERS):
            check_choice("solver", self.solver, _METHODS, ", or an optimistix solver")
        if not isinstance(self.backward_solver, (lx.AbstractLinearSolver, *_OPTIMISTIX_SOLVERS)):
            check_choice(
                "backward_solver", self.backward_solver, _BACKWARD_METHODS, ", or a lineax solver"
            )
        check_choice("backward_mode", self.backward_mode, BackwardMode)
        check_choice("stop_mode", self.stop_mode, ("relative", "absolute"))
        check_choice("on_failure", self.on_failure, ("raise", "warn", "ignore", None))

    def _check_numbers(self) -> None:
        counts = "max_iter", "history", "backward_max_iter", "phantom_steps", "neumann_terms"
        for name in (*counts, "anderson_batch_dims"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_count(name, value, int(name in counts)))
        for name in ("tol", "backward_tol", "alpha", "phantom_tau"):
            if (value := getattr(self, name)) is not None:
                is_tolerance = name.endswith("tol")
                if not isinstance(value, numbers.Real) or not (
                    0 <= float(value) < float("inf") if is_tolerance else 0 < float(value) < 2
                ):
                    rule = "0 or more" if is_tolerance else "between 0 and 2, exclusive"
                    raise ValueError(f"{name} must be a number {rule}; got {value!r}.")
                object.__setattr__(self, name, float(value))
        for step in self.indexing:
            check_count("Each entry of indexing", step, least=0)
            if step > self.step_limit:
                raise ValueError(f"indexing asks for step {step}, past max_iter={self.step_limit}.")

    def _reject_ignored_options(self) -> None:
        for name, modes in _MODES_BY_OPTION.items():
            if getattr(self, name) not in (None, "auto") and self.backward_mode not in modes:
                raise ValueError(
                    f"backward_mode={self.backward_mode!r} would ignore {name}; "
                    f"it belongs to backward_mode={modes[0]!r}."
                )
        for name in ("alpha", "history"):
            # backward_solver="auto" is the default, so it does not justify setting an option.
            readers = [self.solver] + (
                [] if self.backward_solver == "auto" else [self.backward_solver]
            )
            if getattr(self, name) is not None and not any(
                name in _get_option_names(reader) for reader in readers
            ):
                raise ValueError(f"solver={self.solver!r} would ignore {name}; leave it out.")
        if isinstance(self.solver, Method) and (self.tol, self.stop_mode) != (None, "relative"):
            raise ValueError("This solver has its own rtol and atol; leave out tol and stop_mode.")
        if isinstance(self.backward_solver, Method) and self.backward_tol is not None:
            raise ValueError("This backward_solver has its own rtol; leave out backward_tol.")
        has_estimate = self.solver in ("auto", "broyden") or isinstance(self.solver, Broyden)
        if self.backward_mode == "shine" and not has_estimate:
            raise ValueError(f"backward_mode='shine' needs solver='broyden', got {self.solver!r}.")


def _get_option_names(solver: Any) -> Collection[str]:
    if not isinstance(solver, str):
        return ()
    return [field.name for field in dataclasses.fields(_BACKWARD_METHODS[solver])]


def _get_solver_tolerance(solver: Any, state: State) -> Tolerance:
    """A `Method`'s own; else each dtype's default, or an external solver's `rtol` if tighter."""
    if isinstance(solver, Method):
        return make_tolerance(state, solver.rtol, solver.atol)
    rtol, leaves = getattr(solver, "rtol", None) or 1, jax.tree.leaves(state)
    return Tolerance(
        tuple(min(get_default_tolerance(x), max(rtol, _get_min_tolerance(x))) for x in leaves)
    )


def _get_min_tolerance(leaf: State) -> float:
    return min(32 * get_epsilon(leaf), get_default_tolerance(leaf))
