"""Implicit time steps whose increments are far below the solver's tolerance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import silva_jax as sj

Model = sj.SILVAImplicitSpatiotemporalEquilibrium

POINT_COUNT, OFFSET = 32, 300.0
SPACING_AT_OFFSET = float(np.spacing(np.float32(OFFSET)))
HEAT = sj.Diffusion(1.0, 1 / POINT_COUNT)
IDENTITY = np.eye(POINT_COUNT)
LAPLACIAN = (np.roll(IDENTITY, 1, 0) - 2 * IDENTITY + np.roll(IDENTITY, -1, 0)) * POINT_COUNT**2
WAVE = np.float32(OFFSET + np.sin(2 * np.pi * np.arange(POINT_COUNT) / POINT_COUNT))
IS_INTERIOR = np.arange(POINT_COUNT) % 16 > 0


def decay_slowly(u):
    return -u / 200


@pytest.mark.parametrize(
    "options",
    [
        {"known_dynamics": decay_slowly},
        {"known_dynamics": decay_slowly, "config": sj.SolverConfig(solver="picard")},
        {"known_dynamics": decay_slowly, "projector": jax.nn.relu, "theta": 0.5},
        {"known_dynamics": sj.Diffusion(1.0, 1.0), "learned_dynamics": decay_slowly},
    ],
    ids=["newton", "picard", "projector", "inverted_diffusion"],
)
def test_slow_decay_and_its_gradient_match_the_exponential(options):
    model = Model(**options, dt=1e-3, steps=10_000)
    total, gradient = jax.value_and_grad(lambda u: model(u)[0, -1].sum())(jnp.ones((1, 4)))
    np.testing.assert_allclose(total / 4, np.exp(-10 / 200), rtol=1e-6)
    np.testing.assert_allclose(gradient, np.exp(-10 / 200), rtol=3e-4)


def test_increments_below_the_float32_spacing_accumulate():
    model = Model(learned_dynamics=lambda u, rate: rate, dt=1e-3, steps=1000)
    trajectory = model(jnp.full((1, 1), OFFSET), jnp.full((1, 1000, 1), 1e-3))
    expected = OFFSET + 1e-6 * np.arange(1001)
    np.testing.assert_allclose(trajectory[0, :, 0], expected, rtol=0, atol=SPACING_AT_OFFSET)


@pytest.mark.parametrize(
    ("known_dynamics", "is_projected", "limit_multiple", "theta"),
    [
        (HEAT, False, 1, 1.0),
        (HEAT, False, 1, 0.5),
        (HEAT, True, 1, 1.0),
        (lambda u: HEAT(u), False, 1, 1.0),
        (lambda u: HEAT(u), False, 20, 0.5),
    ],
    ids=["inverted", "inverted_crank_nicolson", "projector", "newton", "stiff_crank_nicolson"],
)
def test_heat_wave_on_an_offset_decays_to_float32_resolution(
    known_dynamics, is_projected, limit_multiple, theta
):
    dt, steps = limit_multiple * HEAT.explicit_limit, 400 // limit_multiple
    projector = (lambda u: jnp.where(IS_INTERIOR, u, OFFSET)) if is_projected else None
    model = Model(known_dynamics=known_dynamics, projector=projector, dt=dt, theta=theta)
    result = model(WAVE[None], steps=steps, return_result=True)

    operator = dt * LAPLACIAN * (IS_INTERIOR[:, None] if is_projected else 1)
    step = np.linalg.solve(IDENTITY - theta * operator, IDENTITY + (1 - theta) * operator)
    expected = np.linalg.matrix_power(step, steps) @ WAVE
    assert np.ptp(expected) / 2 == pytest.approx(5e-4, rel=0.2)
    assert result.converged.all()
    np.testing.assert_allclose(result.state[0], expected, rtol=0, atol=2 * SPACING_AT_OFFSET)
    np.testing.assert_allclose(result.solver_result.z[:, 0], result.trajectory[0, 1:], rtol=3e-5)
    if is_projected:
        assert (result.trajectory[0, 1:, ~IS_INTERIOR] == OFFSET).all()


def test_radiative_cooling_converges_when_rounding_of_the_rate_exceeds_the_increment():
    def compute_rate(u):
        return 1e-8 * (OFFSET**4 - u**4)

    result = Model(known_dynamics=compute_rate, dt=0.05)(
        jnp.full((1, 1), OFFSET + 1), steps=300, return_result=True
    )
    expected = [OFFSET + 1]
    for _ in range(300):
        expected.append(
            scipy.optimize.brentq(lambda u: expected[-1] + 0.05 * compute_rate(u) - u, 299, 302)
        )
    assert result.converged.all()
    np.testing.assert_allclose(
        result.trajectory[0, :, 0], expected, rtol=0, atol=2 * SPACING_AT_OFFSET
    )


def test_step_that_removes_most_of_the_state_keeps_its_relative_accuracy():
    heat, mode = sj.Diffusion(1.0, 1 / 16, boundary="dirichlet"), np.arange(1, 16) / 16
    state = Model(known_dynamics=heat, dt=1e4)(np.sin(np.pi * mode)[None], steps=1)[0, -1]
    expected = np.sin(np.pi * mode) / (1 + 1e4 * (32 * np.sin(np.pi / 32)) ** 2)
    np.testing.assert_allclose(state, expected, rtol=1e-5)


@pytest.mark.parametrize(("theta", "dt"), [(1.0, 1e-6), (0.6, 0.05)])
def test_reaction_diffusion_and_its_gradient_match_unrolled_float64_steps(theta, dt):
    reaction, steps = sj.Reaction(key=jax.random.key(0)), 20
    start = np.float32(WAVE - OFFSET + 0.5)[None]

    def compute_loss(u):
        model = Model(known_dynamics=HEAT, learned_dynamics=reaction, dt=dt, theta=theta)
        state = model(u[None], steps=steps)[0, -1]
        return jnp.sum(state**2), state

    def compute_reference_loss(u):
        inverse = np.linalg.inv(IDENTITY - theta * dt * LAPLACIAN)

        def take_step(_, u):
            explicit = u + (1 - theta) * dt * (u @ LAPLACIAN + reaction(u))
            return jax.lax.fori_loop(
                0, 30, lambda _, v: (explicit + theta * dt * reaction(v)) @ inverse, u
            )

        state = jax.lax.fori_loop(0, steps, take_step, u)
        return jnp.sum(state**2), state

    gradient, state = jax.grad(compute_loss, has_aux=True)(start)
    with jax.enable_x64():
        expected = jax.jit(jax.grad(compute_reference_loss, has_aux=True))(np.float64(start))
    np.testing.assert_allclose(gradient, expected[0], rtol=0, atol=2e-5)
    np.testing.assert_allclose(state, expected[1], rtol=0, atol=2e-6)
