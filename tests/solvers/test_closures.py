"""A plain call sees the current value of everything that user code reads, without recompiling."""

import gc
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import silva_jax as sj
from silva_jax.experiments.objectives import CLASSIFICATION, REGRESSION
from silva_jax.nn.functions import ACTIVATIONS
from silva_jax.solvers.tracing import is_library_code, jit, program, retracing_jit
from tests.oracles import assert_close, count_compilations

PICARD = sj.SolverConfig(solver="picard", backward_solver="picard")
X = np.array([1.0, -2.0], np.float32)


def solve(transition, params=None, x=X):
    return sj.solve_equilibrium(transition, params, np.zeros(2, np.float32), x, PICARD).z


@retracing_jit
def call(function, x):
    return function(x)


def assert_follows_changes(compute, compute_expected, values=(0.2, 0.6)):
    """The result is right for each value, and only the first one compiles."""
    assert_close(compute(values[0]), compute_expected(values[0]))
    for value in values[1:]:
        with count_compilations() as compilations:
            result = compute(value)
        assert_close(result, compute_expected(value))
        assert not compilations


@pytest.mark.parametrize("convert", [float, np.float32, lambda a: jnp.array(np.full(2, a, "f4"))])
def test_solve_reads_changed_attribute(convert):
    settings = types.SimpleNamespace()

    def transition(_, z, x):
        return settings.slope * z + x

    def compute(slope):
        settings.slope = convert(slope)
        return solve(transition)

    assert_follows_changes(compute, lambda slope: X / (1 - slope))


def test_new_lambda_and_float_params_reuse_the_executable():
    assert_follows_changes(
        lambda slope: solve(lambda a, z, x: a * z + x, slope), lambda slope: X / (1 - slope)
    )


def test_python_control_flow_on_params_selects_the_program():
    def transition(params, z, x):
        slope, count, mode = params
        return sum([slope * z] * count) + (x if slope > 0 and mode == "add" else -x)

    assert_close(solve(transition, (0.25, 2, "add")), 2 * X)
    assert_close(solve(transition, (-0.5, 1, "add")), -X / 1.5)
    assert_close(solve(transition, (0.25, 2, "subtract")), -2 * X)


@pytest.mark.parametrize(
    "transform, expected",
    [(jax.grad, lambda a: 1 / (1 - a) ** 2), (jax.jit, lambda a: 1 / (1 - a))],
    ids=["grad", "jit"],
)
def test_transformation_reaches_tracer_in_attribute(transform, expected):
    settings = types.SimpleNamespace(slope=jnp.float32(0.1))

    def transition(_, z, x):
        return settings.slope * z + x

    def get_root(slope):
        settings.slope = slope
        return solve(transition)[0]

    solve(transition)
    transformed = transform(get_root)
    assert_follows_changes(lambda a: transformed(np.float32(a)), expected)


def test_vmap_over_closed_over_value_leaks_no_tracer():
    slopes = np.array([0.2, 0.6], np.float32)
    with jax.checking_leaks():
        roots = jax.vmap(lambda a: solve(lambda _, z, x: a * z + x))(slopes)
    assert_close(roots, X / (1 - slopes[:, None]))


def test_new_outer_jit_reads_changed_float_and_compiles_it_in():
    settings = types.SimpleNamespace()

    def transition(_, z, x):
        return settings.slope * z + x

    for settings.slope in (0.25, 0.5):
        traced = jax.jit(lambda x: solve(transition, x=x)).trace(X)
        assert_close(traced.lower().compile()(X), X / (1 - settings.slope))
        solver = next(e for e in traced.jaxpr.eqns if "while" in str(e))
        assert str(settings.slope) in str(solver.params["jaxpr"])


def test_lifted_exponent_has_finite_derivative_at_negative_base():
    config = sj.SolverConfig(solver="picard", backward_mode="implicit_jvp")

    def get_root(x):
        return sj.solve_equilibrium(lambda _, z, x: 0.25 * z**2.0 + x, None, 0.0, x, config).z

    # The root is 2 - 2 sqrt(1 - x).
    assert_close(jax.jvp(get_root, (-0.44,), (1.0,)), (-0.4, 1 / 1.2))


NESTED = {
    "scan": lambda a, w, x: lax.scan(lambda c, y: (a * c + w * y, a * y), x, x)[0],
    "map": lambda a, w, x: lax.map(lambda y: a * y + w, x),
    "while": lambda a, w, x: lax.while_loop(lambda y: y[0] < 9 * a, lambda y: y + a + w, x),
    "cond": lambda a, w, x: lax.cond(x[0] > 3 * a, lambda: a * x + w, lambda: x / a - 2 * w),
    "remat": lambda a, w, x: jax.checkpoint(lambda y: a * y + w)(x),
    "jit": lambda a, w, x: a * jax.jit(lambda y: y * w)(x),
    "scan in cond": lambda a, w, x: lax.switch(
        jnp.int32(x[0]), [lambda: x * w, lambda: lax.fori_loop(0, 2, lambda _, y: a * y + w, x)]
    ),
}


@pytest.mark.parametrize("name", NESTED)
def test_constants_of_nested_jaxprs_are_inputs(name):
    def bind(a):
        return lambda x: NESTED[name](a, np.array([a, 2 * a], np.float32), x)

    assert_follows_changes(lambda a: call(bind(a), X), lambda a: jax.jit(bind(a))(X))


def test_literal_in_jit_body_is_part_of_the_key():
    for a in (2.0, 3.0):
        assert_close(call(jax.jit(lambda x, a=a: a * x), X), a * X)


def test_weak_types_and_x64_are_part_of_the_key():
    assert call(lambda x: 0.1 * x, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    assert call(lambda _: jnp.asarray(0.1), X).weak_type
    assert not call(lambda _: jnp.float32(0.1), X).weak_type
    with jax.enable_x64():
        assert call(lambda _: jnp.asarray(0.1), X).item() == 0.1


def test_callbacks_are_part_of_the_key():
    for function in (np.sin, np.cos):
        result = call(lambda x, f=function: jax.pure_callback(lambda y: f(y), x, x), X)
        assert_close(result, function(X))


def make_custom_product(kind, settings):
    """`x * y`, whose derivative in `x` is multiplied by `settings.scale`."""
    if kind == "vjp":
        product = jax.custom_vjp(jnp.multiply)
        product.defvjp(lambda x, y: (x * y, y), lambda y, g: (settings.scale * y * g, None))
    elif kind == "vjp residual":
        product = jax.custom_vjp(jnp.multiply)
        product.defvjp(lambda x, y: (x * y, settings.scale * y), lambda y, g: (y * g, None))
    else:
        product = jax.custom_jvp(jnp.multiply)

        def differentiate(xs, ts):
            tangent = 0.0 if isinstance(ts[0], jax.custom_derivatives.SymbolicZero) else ts[0]
            return xs[0] * xs[1], settings.scale * tangent * xs[1]

        product.defjvp(differentiate, symbolic_zeros=kind == "symbolic jvp")
    return lambda x: product(x, 1.0)


RULE_KINDS = ["jvp", "symbolic jvp", "vjp", "vjp residual"]


@pytest.mark.parametrize("kind", RULE_KINDS)
def test_changed_derivative_rule_is_a_cache_miss(kind):
    settings = types.SimpleNamespace()
    product = make_custom_product(kind, settings)
    for settings.scale, is_new in ((2.0, True), (3.0, True), (2.0, False)):
        with count_compilations() as compilations:
            gradient = jax.grad(lambda x: call(product, x))(1.0)
        assert gradient == settings.scale and (is_new or not compilations)


@pytest.mark.parametrize("kind", RULE_KINDS)
def test_cached_rule_ignores_later_change_to_its_closure(kind):
    first, second = types.SimpleNamespace(scale=5.0), types.SimpleNamespace(scale=5.0)
    call(make_custom_product(kind, first), 1.0)
    first.scale = 7.0
    assert jax.grad(lambda x: call(make_custom_product(kind, second), x))(1.0) == 5.0


def test_changed_second_derivative_rule_is_a_cache_miss():
    settings = types.SimpleNamespace()
    identity = make_custom_product("jvp", settings)
    half_square = jax.custom_jvp(lambda x: x * x / 2)
    half_square.defjvps(lambda t, _, x: t * identity(x))
    for settings.scale in (2.0, 3.0):
        assert jax.grad(jax.grad(lambda x: call(half_square, x)))(1.0) == settings.scale


def test_solve_with_rule_that_closes_over_a_tracer():
    def transition(slope, z, x):
        scale = jax.custom_jvp(lambda z: slope * z)
        scale.defjvps(lambda t, *_: slope * t)
        return scale(z) + x

    assert_close(sj.solve_equilibrium(transition, jnp.float32(0.5), 0.0, 1.0, PICARD).z, 2.0)


def test_gradient_through_relu_reuses_the_executable():
    def compute(slope):
        return jax.grad(lambda x: solve(lambda _, z, x: jax.nn.relu(slope * z + x), x=x).sum())(X)

    assert_follows_changes(compute, lambda slope: np.array([1 / (1 - slope), 0]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_closed_over_array_is_freed(wrap):
    def solve_with_array():
        data = jnp.ones(12345)
        root = solve(wrap(lambda _, z, x: jax.nn.relu(z / 2 + data.mean())))
        return root, weakref.ref(data)

    root, reference = solve_with_array()
    gc.collect()
    assert_close(root, np.full(2, 2.0))
    assert reference() is None and all(x.shape != (12345,) for x in jax.live_arrays())


def test_least_recently_used_program_is_evicted(monkeypatch):
    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setattr(program, "_MAX_PROGRAMS", 2)
    for function in (jnp.sin, jnp.cos, jnp.sin, jnp.tan):
        call(lambda x, f=function: f(x), X)
    assert [p.jaxpr.eqns[0].primitive.name for p in program._programs.values()] == ["sin", "tan"]
    evicted = weakref.ref(next(iter(program._programs.values())))
    program._programs.clear()
    jit.get_jitted.cache_clear()
    gc.collect()
    assert evicted() is None


def test_is_library_code_looks_inside_wrappers_and_static_fields():
    class Subclass(eqx.nn.Identity):
        pass

    key, custom_tanh = jax.random.key(0), jax.custom_jvp(jnp.tanh)
    custom_tanh.defjvps(lambda t, *_: t)
    assert is_library_code((eqx.nn.MLP(2, 2, 2, 1, key=key), jnp.tanh, PICARD, {"mode": "add"}))
    assert is_library_code((ACTIVATIONS, CLASSIFICATION, REGRESSION, sj.TrainConfig()))
    for part in (lambda x: x, custom_tanh, jax.vmap(custom_tanh), jax.jit(solve), Subclass()):
        assert not is_library_code(eqx.nn.MLP(2, 2, 2, 1, activation=part, key=key))
        assert not is_library_code(eqx.nn.Lambda(part))


class AffineEquilibrium(sj.Equilibrium):
    """Its output is `scale**2 * weight * x / (1 - scale)`, where `scale` is a class attribute."""

    weight: jax.Array
    config = PICARD
    settings = types.SimpleNamespace(scale=0.5)

    def context(self, x):
        return self.settings.scale * self.weight * x

    def initial_state(self, context):
        return jnp.zeros_like(context)

    def transition(self, z, context):
        return self.settings.scale * z + context

    def readout(self, z, context):
        return self.settings.scale * z

    def report(self, output, result, context):
        return output + self.settings.scale


def make_affine_model(scale):
    AffineEquilibrium.settings.scale = scale
    return AffineEquilibrium(jnp.float32(1))


def test_every_method_of_a_subclass_reads_changed_attribute():
    assert_follows_changes(
        lambda scale: make_affine_model(scale)(X[None], return_result=True),
        lambda scale: scale**2 * X[None] / (1 - scale) + scale,
    )


def test_evaluate_reads_changed_attribute():
    data = X[:, None], np.zeros((2, 1), np.float32)
    assert_follows_changes(
        lambda scale: sj.evaluate(make_affine_model(scale), data)["loss"],
        lambda scale: np.mean((scale**2 * X / (1 - scale)) ** 2),
    )


@pytest.mark.parametrize("parallel", [None, "jit"])
def test_fit_supervised_reads_changed_attribute(parallel):
    def fit(scale):
        return sj.fit_supervised(
            make_affine_model(jnp.float32(scale)),
            (X[:, None], np.zeros((2, 1), np.float32)),
            config=sj.TrainConfig(epochs=1, clip_norm=None),
            key=jax.random.key(0),
            optimizer=optax.sgd(0.1),
            parallel=parallel and sj.Parallel(using=parallel, devices=jax.devices()[:2]),
            progress=False,
        ).model.weight

    assert_follows_changes(fit, lambda a: 1 - 0.2 * np.mean((a**2 * X / (1 - a)) ** 2))


def test_sequence_of_solves_reads_changed_attribute():
    settings = types.SimpleNamespace()
    model = sj.SILVAImplicitSpatiotemporalEquilibrium(
        known_dynamics=lambda u: -settings.rate * u, dt=0.5, steps=2, config=PICARD
    )

    def compute(rate):
        settings.rate = rate
        return np.asarray(model(X[None]))[0, -1]

    assert_follows_changes(compute, lambda rate: X / (1 + 0.5 * rate) ** 2)


def test_diagnostics_read_changed_attribute():
    settings = types.SimpleNamespace()

    def state_map(z):
        return settings.slope * z

    def compute(slope):
        settings.slope = slope
        report = sj.stability_report(state_map, X)
        return report.spectral_radius, report.residual

    assert_follows_changes(compute, lambda slope: (slope, (1 - slope) / slope))
