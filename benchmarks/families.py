"""Time one family through each interface that users call."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import silva_jax as sj
from benchmarks.cases import CASES
from benchmarks.timing import LEARNING_RATE, has_peer, interleaved_ms, seconds
from silva_jax.experiments.resources import measure
from silva_jax.solvers.staging import stage

SEEDS = 4
# The plain steps that each side takes, each way, where the reference's parts have no root.
BUDGET = 20
_CHAIN = 8


def call(model, inputs):
    is_random = isinstance(model, sj.SILVABayesianDEQ)
    output = model(*inputs, key=jax.random.key(0)) if is_random else model(*inputs)
    return getattr(output, "euler_residual", output)


class TrainingStep:
    """A gradient and an Adam update, in place. Given several models, it maps over them."""

    def __init__(self, models, inputs, is_budget=False):
        optimizer, rest = optax.adam(LEARNING_RATE), eqx.filter(models[0], eqx.is_array, True)

        def loss(weights, probe, inputs):
            with sj.record_solves(probe) as solves:
                output = call(eqx.combine(weights, rest), inputs)
            return ((output - 0.5) ** 2).mean(), [s.result.evaluations.mean() for s in solves]

        def step(state, inputs):
            differentiate = jax.grad(loss, (0, 1), has_aux=True)
            (gradient, probe), forward = differentiate(state[0], sj.BackwardProbe(), inputs)
            if is_budget:
                # A failed adjoint is NaN. In the weights, it would end every later solve at once.
                gradient = jax.tree.map(jnp.nan_to_num, gradient)
            updates, memory = optimizer.update(gradient, state[1])
            return (optax.apply_updates(state[0], updates), memory), (forward, probe.evaluations)

        weights = [eqx.filter(model, eqx.is_array) for model in models]
        states = [(w, optimizer.init(w)) for w in weights]
        join = (lambda *x: jnp.stack(x)) if len(models) > 1 else jnp.copy
        self.state, self.inputs = jax.tree.map(join, *states), inputs
        mapped = jax.vmap(step, (0, None)) if len(models) > 1 else step
        self.step = jax.jit(mapped, donate_argnums=0)
        self.compile_seconds = seconds(self._compile)

    def _compile(self):
        self.compiled = self.step.lower(self.state, self.inputs).compile()

    def __call__(self):
        self.state, evaluations = self.step(self.state, self.inputs)
        return evaluations, self.state[1][0].count

    def megabytes(self) -> float:
        """The most that the compiled program holds at once."""
        sizes = self.compiled.memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        return (held - sizes.alias_size_in_bytes) / 1e6


@eqx.filter_jit
def _bare_transitions(model, inputs):
    """Each solve's transition, with its fixed work done, a state, and the solves it stands for."""
    with sj.record_solves(quiet=True) as solves:
        call(model, inputs)
    starts = (jax.tree.map(jnp.ones_like, solve.result.z) for solve in solves)
    return [
        (*stage(solve.transition, z), solve.result.evaluations.size)
        for solve, z in zip(solves, starts, strict=True)
    ]


def _bare_evaluations(transitions):
    @jax.jit
    def chain(transition, z):
        return jax.lax.fori_loop(0, _CHAIN, lambda _, z: transition(z), z)

    return [functools.partial(chain, transition, z) for transition, z, _ in transitions]


def _tune(name, case) -> dict:
    """The reference's settings, and whether they are a budget."""
    from benchmarks import reference

    if not case.tuned:
        return {"settings": [{}], "budget": False}
    settings = reference.fastest_accurate(case) if reference.has_root(CASES[name](1)) else []
    return {"settings": settings or reference.fastest_budget(case, BUDGET), "budget": not settings}


def measure_family(name: str, scale: int, tuning: dict) -> dict:
    """`tuning` holds the reference's settings from an earlier run, and is filled in if empty."""
    case, runs, config = CASES[name](scale), {}, {}
    if case.theirs and has_peer("silva_networks"):
        from benchmarks import reference

        tuning |= tuning or _tune(name, case)
        for index, settings in enumerate(tuning["settings"]):
            runs[f"reference {index}"] = reference.training_step(case, settings)
        if tuning["budget"]:
            steps = {"max_iter": BUDGET, "backward_max_iter": BUDGET, "tol": 0, "backward_tol": 0}
            methods = {"solver": "picard", "backward_solver": "picard", "on_failure": "ignore"}
            config = {"config": sj.SolverConfig(**steps, **methods)}

    models = [case.ours(jax.random.key(seed), **config) for seed in range(SEEDS)]
    is_graph = "edge_index" in case.keywords
    inputs = jax.device_put([sj.make_graph(*case.inputs)] if is_graph else list(case.inputs))
    runs["step"] = step = TrainingStep(models[:1], inputs, bool(config))
    (forward, backward), _ = jax.device_get(step())
    row = {"input": list(case.inputs[0].shape), "budget": bool(config)}
    row |= {"compile s": step.compile_seconds, "memory MB": step.megabytes()}

    weights, rest = eqx.partition(models[0], eqx.is_array)
    compiled = jax.jit(lambda weights, inputs: call(eqx.combine(weights, rest), inputs))
    runs["forward"] = functools.partial(compiled, weights, inputs)
    runs["plain"] = functools.partial(call, models[0], inputs)
    runs["seeds"] = TrainingStep(models, inputs, bool(config))
    seconds(runs["plain"])
    with measure() as costs:
        seconds(runs["plain"])
    row["recompiles"] = costs["compile_seconds"] > 0

    transitions = _bare_transitions(models[0], inputs)
    times = interleaved_ms(runs | dict(enumerate(_bare_evaluations(transitions))))
    each = [times.pop(index) / _CHAIN for index in range(len(transitions))]
    count = sum(float(n) * size for n, (*_, size) in zip(forward, transitions, strict=True))
    # Going back through unrolled steps is not counted.
    row["evaluations"] = round(count + float(backward))
    floor = sum(float(n) * time for n, time in zip(forward, each, strict=True))
    row["floor ms"] = floor * row["evaluations"] / count if count else None
    if rivals := [times.pop(name) for name in runs if name.startswith("reference")]:
        times["reference"] = min(rivals)
    times["seeds"] /= SEEDS
    return row | {"ms": times}
