"""Trace a function of the state, and apply the selected rewrites to it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from silva_jax.solvers.loops import vary, varying_axes
from silva_jax.solvers.space import State, add
from silva_jax.solvers.staging import interpreter, layout, mixed_precision, rewrites, scatter
from silva_jax.solvers.staging.collectives import find_collective_axes
from silva_jax.solvers.staging.concatenation import split_concatenations
from silva_jax.solvers.staging.hoisting import Program, hoist_invariants

StateFunction = Callable[[State], State]

# Part of `jit`'s cache key, because it changes what `call_with_rewrites` traces.
_rewrites_deferred = jax.make_user_context(False)


class StagedTransition(eqx.Module):
    """A function of the state alone. Every other value that it reads is a differentiable leaf.

    Attributes:
        constants: The closed-over and hoisted values.
        offset: For the linear problem `z = offset + J z`, the constant term. The program is `J`.
    """

    program: Program = eqx.field(static=True)
    constants: list[Array]
    offset: State | None = None

    def __call__(self, z: State) -> State:
        return self._evaluate(rewrites.rewrite_equation, z)

    @property
    def equation_count(self) -> int:
        """The number of top-level equations that each call evaluates."""
        return len(self.program.equations)

    def with_offset(self, offset: State | None) -> "StagedTransition":
        return StagedTransition(self.program, self.constants, offset)

    def jacobian(self, z: State) -> "StagedTransition":
        """The linear map `v -> J v` at `z`."""
        # Convolutions stay unexpanded, so that `reduce_precision` finds them in the result.
        function = functools.partial(self._evaluate, interpreter.bind_equation)
        return stage(lambda v: jax.linearize(function, z)[1](v), z)[0]

    def jacobian_transpose(self, z: State) -> "StagedTransition":
        """The linear map `v -> J' v` at `z`."""
        function = functools.partial(self._evaluate, interpreter.bind_equation)
        return stage(lambda v: jax.vjp(function, z)[1](v)[0], z)[0]

    def get_collective_axes(self) -> tuple[Any, ...]:
        """The enclosing `shard_map`, `pmap` or `vmap` axes across which each call communicates.

        A loop over the transition must take the same number of steps along them. A derivative rule
        can contain other collectives, which the result of `jacobian_transpose` reports.
        """
        return find_collective_axes(self.program.equations)

    def apply_rewrites(self, z: State) -> "StagedTransition":
        """Expand convolutions, short sums and scatters now, so that their set-up runs only once."""
        transition = self
        if any(map(rewrites.needs_rewrite, self.program.equations)):
            transition = stage(self.with_offset(None), z)[0].with_offset(self.offset)
        return transition._expand_scatters()

    def optimize_layout(
        self, z0: State, sample_axis_count: int
    ) -> tuple["StagedTransition", State, StateFunction]:
        """Transpose the images in the state to channels-last, where that is faster.

        Returns:
            The transition and `z0` in the new layout, and the function that restores a state's
            original layout. The first `sample_axis_count` axes of every leaf are unchanged.
        """
        leaves, structure = jax.tree.flatten(z0)
        image_shapes = layout.find_image_shapes(self.program.equations, leaves, sample_axis_count)
        if image_shapes is None or not rewrites.is_selected("layout"):
            return self, z0, lambda z: z
        shapes = [leaf.shape for leaf in leaves]

        def transpose_leaves(values: Sequence[Any]) -> State:
            return jax.tree.unflatten(
                structure,
                [
                    layout.to_channels_last(x, shape) if shape else layout.restore_layout(x)
                    for x, shape in zip(values, image_shapes, strict=True)
                ],
            )

        def wrap_leaves(z: State) -> list[Any]:
            triples = zip(jax.tree.leaves(z), shapes, image_shapes, strict=True)
            return [layout.ChannelsLast(x, shape) if image else x for x, shape, image in triples]

        def apply_transposed(z: State) -> State:
            outputs = self.program.evaluate(self.constants, wrap_leaves(z), layout.propagate_layout)
            return transpose_leaves(outputs)

        def restore_layout(z: State) -> State:
            return jax.tree.unflatten(structure, map(layout.restore_layout, wrap_leaves(z)))

        transition, z0 = stage(apply_transposed, transpose_leaves(leaves))
        if self.offset is not None:
            transition = transition.with_offset(transpose_leaves(jax.tree.leaves(self.offset)))
        return transition, z0, restore_layout

    def reduce_precision(self, z: State) -> Callable[[State], tuple[State, StateFunction]] | None:
        """Prepare bfloat16 approximations of the large products with loop-invariant weights.

        Call this outside the loop, and before `apply_rewrites`, which expands convolutions.

        Returns:
            `None` if there is no such product, or if the platform gains nothing. Otherwise a
            function that maps a state like `z` to the transition's exact value there, and to an
            approximate transition whose error is proportional to the distance from that state.
        """
        if not rewrites.is_selected("mixed_precision"):
            return None
        if not (products := mixed_precision.prepare_products(self.program, self.constants)):
            return None
        if (transition := self._expand_scatters()) is not self:
            products = mixed_precision.prepare_products(transition.program, transition.constants)

        def anchor_transition(z: State) -> tuple[State, StateFunction]:
            exact_rule, approximate_rule = mixed_precision.make_rules(products)
            return transition._evaluate(exact_rule, z), functools.partial(
                transition._evaluate, approximate_rule
            )

        return anchor_transition

    def _expand_scatters(self) -> "StagedTransition":
        program = self.program
        if not rewrites.is_selected("scatter") or not (scatters := scatter.find_scatters(program)):
            return self
        closed = jax.make_jaxpr(
            lambda *xs: program.evaluate(self.constants, xs, scatter.make_rule(program, scatters))
        )(*(variable.aval for variable in program.inputs))
        return StagedTransition(*hoist_invariants(closed), self.offset)

    def _evaluate(self, rule: interpreter.Rule, z: State) -> State:
        leaves, structure = jax.tree.flatten(z)
        output = jax.tree.unflatten(structure, self.program.evaluate(self.constants, leaves, rule))
        return output if self.offset is None else add(self.offset, output)


def stage(function: StateFunction, z: State) -> tuple[StagedTransition, State]:
    """Trace `function`, and evaluate now whatever does not depend on its argument.

    Also returns `z`, with the sharding and the varying axes that the iterates will have.
    """
    with defer_rewrites():
        traced, _ = _trace_function(function, z)
    if any(varying_axes(x) != varying_axes((z, traced.out_avals)) for x in jax.tree.leaves(z)):
        return stage(function, vary(z, traced.out_avals))
    leaves, structure = jax.tree.flatten(z)
    resharded = [_match_sharding(*pair) for pair in zip(leaves, traced.out_avals, strict=True)]
    if any(old is not new for old, new in zip(leaves, resharded, strict=True)):
        return stage(function, jax.tree.unflatten(structure, resharded))
    closed = jax.make_jaxpr(
        lambda *xs: vary(interpreter.evaluate_jaxpr(traced, xs, interpreter.inline_jit), xs)
    )(*jax.tree.leaves(z))
    if rewrites.is_selected("concatenation"):
        closed = split_concatenations(closed)
    return StagedTransition(*hoist_invariants(closed)), z


def _match_sharding(leaf: Array, output_type: Any) -> Array:
    """Shard a replicated leaf like the transition's output, on a mesh with explicit axes."""
    if any(jax.typeof(leaf).sharding.spec) or not any(output_type.sharding.spec):
        return leaf
    return jax.sharding.reshard(leaf, output_type.sharding)


def defer_rewrites() -> AbstractContextManager[None]:
    """A context in which `call_with_rewrites` is a plain call, for a trace that `stage` receives.

    The solver chooses the state's layout from the unexpanded convolutions, and expands them later.
    """
    return _rewrites_deferred(True)


def call_with_rewrites(function: Callable[[Any], Any], x: Any) -> Any:
    """Compute `function(x)` with its convolutions and short sums rewritten.

    This is for work outside a solve, which is just as slow inside a training loop's `scan`.
    """
    # Under JAX's debugging modes, the operation that first returns a non-finite value has to raise.
    is_debugging = jax.debug_nans.value or jax.debug_infs.value
    if _rewrites_deferred.value or is_debugging or not rewrites.is_selected("convolution"):
        return function(x)
    closed, output_shapes = _trace_function(function, x)

    def propagate_layout(*leaves: Any) -> list[Any]:
        outputs = interpreter.evaluate_jaxpr(closed, leaves, layout.propagate_layout)
        return list(map(layout.restore_layout, outputs))

    leaves, program = jax.tree.leaves(x), closed
    if rewrites.is_selected("layout") and any(map(rewrites.needs_rewrite, closed.eqns)):
        program = jax.make_jaxpr(propagate_layout)(*leaves)
    outputs = interpreter.evaluate_jaxpr(program, leaves, rewrites.rewrite_equation)
    return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)


def _trace_function(function: Callable[[Any], Any], x: Any) -> tuple[Any, Any]:
    # `make_jaxpr` caches by function, and would miss a change to a value that `function` reads.
    return jax.make_jaxpr(lambda x: function(x), return_shape=True)(x)
