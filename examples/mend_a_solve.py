"""A solve fails. Its error and the diagnostics say why, and what mends it."""

import jax.numpy as jnp

import silva_jax as sj


def transition(stiffness, z, x):
    return x - stiffness * jnp.tanh(z)


def solve(**options):
    config = sj.SolverConfig(solver="picard", **options)
    return sj.solve_equilibrium(transition, 3.0, jnp.zeros(2), jnp.array([0.5, 1.0]), config)


try:
    solve()
except sj.ConvergenceError as error:
    print(error)

with sj.record_solves(quiet=True) as solves:
    solve()
report = sj.stability_report(solves[0].transition, jnp.zeros(2))
print(report)
print("converged:", solve(alpha=report.best_alpha).converged)
