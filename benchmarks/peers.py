"""One value-and-gradient step in each peer library.

Each builder takes a workload, its reference and a `Method`, and returns a function from a relative
tolerance to a `Step`. All compute the context once per step.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.accuracy import Reference
from benchmarks.models import Workload
from benchmarks.steps import Step, compile_step, use_full_precision

MAX_PICARD_STEPS = 1500
# These methods allocate for, or slow down with, every step that they are allowed.
MAX_ACCELERATED_STEPS = 200
_BROYDEN_HISTORY_SIZE = 20


@dataclasses.dataclass(frozen=True)
class Method:
    """With `per_sample`, each sample has its own history and convergence check."""

    forward: str
    backward: str
    per_sample: bool = False

    def __str__(self) -> str:
        return f"{self.forward}+{self.backward}" + " per sample" * self.per_sample


def _get_max_steps(name):
    return MAX_PICARD_STEPS if name == "picard" else MAX_ACCELERATED_STEPS


def _get_norms(reference, method):
    """The typical norms of a root and a cotangent, as `method` measures them."""
    sample_count = len(reference.root) if method.per_sample else 1
    return [norm / sample_count**0.5 for norm in (reference.root_norm, reference.cotangent_norm)]


def _compute_ridge(tol, norm):
    """The peers' default ridge terms are absolute, and disable Anderson mixing near the root."""
    return (tol * norm) ** 2 / 100


def _compile_peer_step(workload, method, solve, traced_tolerance=False):
    """`solve(f, z0, params, context)` returns the root of `f(z, params, context)`."""

    def transition(z, params, context):
        return use_full_precision(workload.model.transition)(params, z, context)

    def solve_batch(params, z0, context, *tol):
        return solve(transition, z0, params, context, *tol)

    def solve_samples(params, z0, context, *tol):
        return jax.vmap(lambda z0, u: solve_batch(params, z0[None], u[None], *tol)[0])(z0, context)

    # The solvers' own products need full precision too, so the context covers the whole trace.
    solve_all = solve_samples if method.per_sample else solve_batch
    step = use_full_precision(compile_step)(workload, solve_all, traced_tolerance)
    return dataclasses.replace(step, run=use_full_precision(step.run))


def build_jaxopt(workload, reference, method):
    import jaxopt
    from jaxopt.linear_solve import solve_bicgstab, solve_gmres

    root_norm, _ = _get_norms(reference, method)

    def make_solver(name, f, tol, norm, **options):
        options |= {"maxiter": _get_max_steps(name), "tol": tol * norm, "unroll": False}
        if name == "picard":
            return jaxopt.FixedPointIteration(f, **options)
        return jaxopt.AndersonAcceleration(f, ridge=_compute_ridge(tol, norm), **options)

    def solve_adjoint(matvec, b, tol):
        if method.backward == "gmres":
            return solve_gmres(matvec, b, tol=tol, maxiter=20, solve_method="incremental")
        if method.backward == "bicgstab":
            return solve_bicgstab(matvec, b, tol=tol, maxiter=MAX_ACCELERATED_STEPS)

        def transition(u):
            # jaxopt's operator is J - I.
            return matvec(u) + u - b

        norm = jnp.linalg.norm(b)
        solver = make_solver(method.backward, transition, tol, norm, implicit_diff=False)
        return solver.run(-b).params

    def solve(f, z0, params, context, tol):
        adjoint = functools.partial(solve_adjoint, tol=tol)
        solver = make_solver(method.forward, f, tol, root_norm, implicit_diff_solve=adjoint)
        return solver.run(z0, params, context).params

    return _compile_peer_step(workload, method, solve, traced_tolerance=True).bind_tolerance


def build_optimistix(workload, reference, method):
    import lineax as lx
    import optimistix as optx

    # Its tolerances apply to each element.
    root_rms, cotangent_rms = (x / reference.root.size**0.5 for x in _get_norms(reference, method))
    restart = int(method.backward.removeprefix("gmres"))

    def solve(f, z0, params, context, tol):
        gmres = lx.GMRES(10 * tol, 30 * tol * cotangent_rms, restart=restart, max_steps=60)
        solution = optx.fixed_point(
            lambda z, arguments: f(z, *arguments),
            optx.FixedPointIteration(tol, 3 * tol * root_rms),
            z0,
            (params, context),
            max_steps=MAX_PICARD_STEPS,
            adjoint=optx.ImplicitAdjoint(gmres),
            throw=False,
        )
        return solution.value

    return _compile_peer_step(workload, method, solve, traced_tolerance=True).bind_tolerance


def build_banax(workload, reference, method):
    from banax import adjoint, solver

    def make_solver(name, norm, tol):
        options = {"ridge": _compute_ridge(tol, norm)} if name == "anderson" else {}
        return getattr(solver, name.title())(rtol=tol, max_steps=_get_max_steps(name), **options)

    def make_step(tol):
        root_norm, cotangent_norm = _get_norms(reference, method)
        implicit = adjoint.Implicit(
            solver=make_solver(method.forward, root_norm, tol),
            b_solver=make_solver(method.backward, cotangent_norm, tol),
        )
        return _compile_peer_step(workload, method, lambda f, z0, *x: implicit((f, x), z0).value)

    return make_step


def build_silva_networks(workload, reference, method):
    import silva_networks

    from benchmarks.torch_models import make_step_factory

    make_torch_step = make_step_factory(workload)

    def make_step(tol):
        options = {"solver": method.forward, "max_iter": _get_max_steps(method.forward)}
        options |= {"tol": tol, "stop_mode": "relative"}
        options |= {"ridge": _compute_ridge(tol, _get_norms(reference, method)[0])}
        options |= {"anderson_batch_dims": int(method.per_sample)}
        if method.backward != "unrolled":
            options |= {"backward_mode": "implicit", "backward_solver": method.backward}
            options |= {"backward_tol": tol, "backward_stop_mode": "relative"}
            options |= {"backward_max_iter": _get_max_steps(method.backward)}
        config = silva_networks.SolverConfig(**options)

        def solve(problem, z0):
            inputs = {"params": problem.weights, "tensors": [problem.context]}
            return silva_networks.solve_equilibrium(problem.transition, z0, config, **inputs).z

        return make_torch_step(solve)

    return make_step


def build_torchdeq(workload, reference, method):
    import torchdeq
    from torchdeq.solver import get_solver, register_solver

    from benchmarks.torch_models import make_step_factory

    make_torch_step = make_step_factory(workload)

    def make_step(tol):
        options = {"ift": True}
        names, norms = (method.forward, method.backward), _get_norms(reference, method)
        for side, name, norm in zip("fb", names, norms, strict=True):
            # Registering a solver is the only way to pass options to the backward one.
            solver = get_solver(name.replace("picard", "fixed_point_iter"))
            extra = {"lam": _compute_ridge(tol, norm), "LBFGS_thres": _BROYDEN_HISTORY_SIZE}
            register_solver(side, functools.partial(solver, **extra))
            options |= {f"{side}_solver": side, f"{side}_max_iter": _get_max_steps(name)}
            options |= {f"{side}_tol": tol, f"{side}_stop_mode": "rel"}
        deq = torchdeq.get_deq(**options)

        def solve(problem, z0):
            if method.per_sample:
                return deq(problem.transition, z0)[0][-1]
            return deq(lambda z: problem.transition(z[0])[None], z0[None])[0][-1][0]

        return make_torch_step(solve)

    return make_step


@dataclasses.dataclass(frozen=True)
class Peer:
    """`methods` starts with those that are most often the fastest, to bound the later trials."""

    build: Callable[[Workload, Reference, Method], Callable[[float], Step]]
    methods: list[Method]

    def make_step_factories(
        self, workload: Workload, reference: Reference
    ) -> dict[str, Callable[[float], Step]]:
        """For each applicable method, a function from a tolerance to its step, built once."""
        build = functools.cache(lambda method: self.build(workload, reference, method))
        make_step = functools.cache(lambda method, tol: build(method)(tol))
        methods = [m for m in self.methods if workload.model.is_per_sample or not m.per_sample]
        return {str(method): functools.partial(make_step, method) for method in methods}


PEERS = {
    "jaxopt": Peer(
        build_jaxopt,
        [
            Method("picard", "picard"),
            Method("anderson", "anderson"),
            Method("picard", "bicgstab"),
            Method("anderson", "anderson", per_sample=True),
            Method("anderson", "bicgstab"),
            Method("picard", "gmres"),
            Method("anderson", "gmres"),
        ],
    ),
    "optimistix": Peer(build_optimistix, [Method("picard", "gmres5"), Method("picard", "gmres20")]),
    "banax": Peer(
        build_banax,
        [
            Method("picard", "picard"),
            Method("anderson", "anderson"),
            Method("anderson", "anderson", per_sample=True),
            Method("broyden", "broyden"),
            Method("broyden", "broyden", per_sample=True),
        ],
    ),
    "silva_networks": Peer(
        build_silva_networks,
        [
            Method("picard", "picard"),
            Method("picard", "unrolled"),
            Method("picard", "gmres"),
            Method("anderson", "gmres"),
            Method("anderson", "picard", per_sample=True),
        ],
    ),
    "torchdeq": Peer(
        build_torchdeq,
        [
            Method("picard", "picard"),
            Method("anderson", "anderson", per_sample=True),
            Method("anderson", "anderson"),
            Method("picard", "picard", per_sample=True),
            Method("broyden", "broyden", per_sample=True),
            Method("broyden", "broyden"),
        ],
    ),
}
