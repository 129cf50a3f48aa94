import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec as P

from silva_jax.solvers.staging import stage
from silva_jax.solvers.staging.samples import restrict_samples
from tests.oracles import assert_close
from tests.solvers.staging.programs import convolve, list_primitives, ramp_vjp, sample_normal

# All axes have the same size, so that no shape identifies the sample axis.
SIZE = 4
CUBE = sample_normal(SIZE, SIZE, SIZE, seed=1)
MATRIX = sample_normal(SIZE, SIZE, seed=2, scale=0.5)
INDICES = np.array([3, 0, 3], "int32")
ORDER = np.array([2, 0, 0, 1])


def along_last_axis(function):
    return lambda x, axis: jnp.moveaxis(function(jnp.moveaxis(x, axis, -1)), -1, axis)


def multiply_merged(x):
    return (x.reshape(-1, SIZE) @ MATRIX + CUBE.reshape(-1, SIZE)).reshape(x.shape)


def convolve_merged(x):
    return convolve(x.reshape(-1, 1, SIZE), MATRIX[None, :1, :3]).reshape(x.shape)


def pool(x, axis, initial, reducer):
    window = [3 if other == axis else 1 for other in range(3)]
    return lax.reduce_window(x, initial, reducer, window, (1, 1, 1), "SAME")


def pad_and_crop(x, axis):
    return lax.pad(x, 0.5, [(1, -1, 0) if other == axis else (0, 0, 0) for other in range(3)])


def shift_dynamically(x, axis):
    start = jnp.asarray(ORDER)[0]
    return lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, start, 2, axis), 1, axis)


def solve_triangular(x):
    matrices = jnp.broadcast_to(MATRIX + 3 * np.eye(SIZE, dtype="float32"), (SIZE,) * 4)
    return lax.linalg.triangular_solve(matrices, x[..., None], left_side=True)[..., 0]


# Each operation preserves the shape, and combines elements along `axis` only.
OPERATIONS = {
    "sum": lambda x, axis: x - x.mean(axis, keepdims=True) * CUBE,
    "softmax": lambda x, axis: 3 * jax.nn.softmax(x, axis, where=CUBE > -1),
    "argmax": lambda x, axis: x * (x + CUBE).argmax(axis, keepdims=True),
    "cumsum": lambda x, axis: jnp.cumsum(x, axis) * lax.broadcasted_iota(x.dtype, x.shape, 1),
    "sort": lambda x, axis: jnp.sort(x + CUBE, axis),
    "top_k": along_last_axis(lambda x: jnp.tile(lax.top_k(x + CUBE, 2)[0], 2)),
    "rev": lambda x, axis: jax.nn.relu(jnp.flip(x, axis) + MATRIX) + x,
    "roll": lambda x, axis: ramp_vjp(jnp.roll(x, 1, axis)),
    "split": lambda x, axis: jnp.concatenate(jnp.split(x, 2, axis)[::-1], axis),
    "stack": lambda x, axis: jnp.stack(jnp.unstack(x, axis=axis)[::-1], axis),
    "index": lambda x, axis: x + jnp.expand_dims(lax.index_in_dim(x, 1, axis, False), axis),
    "pad": pad_and_crop,
    "dynamic_slice": shift_dynamically,
    "fft": lambda x, axis: jnp.fft.irfft(jnp.fft.rfft(x, axis=axis) ** 2, axis=axis),
    "gather": lambda x, axis: jnp.take(x, ORDER, axis),
    "batched_gather": lambda x, axis: jnp.take_along_axis(x, CUBE.argsort(axis), axis),
    "scatter": lambda x, axis: x.at[(slice(None),) * axis + (ORDER,)].add(x),
    "max_pool": lambda x, axis: pool(x + CUBE, axis, -np.inf, lax.max),
    "sum_pool": lambda x, axis: pool(x, axis, 0.0, lax.add),
    "left_product": lambda x, axis: jnp.moveaxis(jnp.tensordot(MATRIX, x, (1, axis)), 0, axis),
    "batched_product": along_last_axis(lambda x: jnp.einsum("abi,abj,abj->abi", x, x, CUBE)),
    "merged_product": along_last_axis(multiply_merged),
    "convolution": along_last_axis(convolve_merged),
    "triangular_solve": along_last_axis(solve_triangular),
    "remat": along_last_axis(jax.checkpoint(jax.jit(lambda x: jnp.sin(x @ MATRIX)))),
}
SEED_COUNT = len(OPERATIONS) // 3 + 1


def make_program(seed, is_coupled):
    """Three operations between random transpositions. `SEED_COUNT` seeds cover all operations."""
    rng = np.random.default_rng(seed)
    coupled_index = rng.integers(3) if is_coupled else None
    layers = []
    for index in range(3):
        operation = list(OPERATIONS.values())[(3 * seed + index) % len(OPERATIONS)]
        permutation = rng.permutation(3).tolist()
        axis = permutation.index(0 if index == coupled_index else rng.integers(1, 3))
        layers.append((operation, permutation, axis))

    def apply_layers(z):
        for operation, permutation, axis in layers:
            output = operation(z.transpose(permutation), axis)
            z = jnp.sin(output.transpose(np.argsort(permutation))) + 0.3 * z
        return z

    return apply_layers


def select_samples(tree, indices):
    return jax.tree.map(lambda x: x[indices], tree)


def compare_on_subset(function, z, indices):
    """The restricted transition and its transpose, and the same from `function` and `jax.vjp`."""
    transition, z = stage(function, z)
    offset = jax.tree.map(jnp.cos, z)
    transposed = transition.jacobian_transpose(z).with_offset(offset)
    subset = select_samples(z, indices)
    actual = [restrict_samples(t, z)(indices)(subset) for t in (transition, transposed)]
    value, pullback = jax.vjp(function, z)
    return actual, select_samples([value, jax.tree.map(jnp.add, offset, pullback(z)[0])], indices)


def assert_restriction_matches(function, z):
    assert_close(*jax.jit(lambda *xs: compare_on_subset(function, *xs))(z, INDICES))


def can_restrict(function, z):
    """Whether the transition, and its transposed Jacobian, can be restricted. Only traces."""
    results = []

    def analyze_transitions(z):
        transition, z = stage(function, z)
        for candidate in (transition, transition.jacobian_transpose(z)):
            results.append(restrict_samples(candidate, z) is not None)

    jax.eval_shape(analyze_transitions, z)
    return results


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_programs_match_on_a_subset(seed):
    assert_restriction_matches(make_program(seed, False), sample_normal(*CUBE.shape))


@pytest.mark.parametrize("is_coupled", [False, True])
@pytest.mark.parametrize("seed", [12, 16])
def test_restriction_exists_if_the_jacobian_is_block_diagonal(seed, is_coupled):
    function, z = make_program(seed, is_coupled), sample_normal(*CUBE.shape)
    blocks = np.abs(jax.jit(jax.jacrev(function))(z)).sum((1, 2, 4, 5))
    is_block_diagonal = not blocks[~np.eye(SIZE, dtype=bool)].any()
    assert is_block_diagonal != is_coupled
    assert can_restrict(function, z) == [is_block_diagonal] * 2


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_along_the_sample_axis_are_rejected(name):
    results = [can_restrict(lambda z, a=axis: OPERATIONS[name](z, a), CUBE) for axis in range(3)]
    # The derivative of `argmax` is zero, so the Jacobian is block diagonal.
    assert results == [[False, name == "argmax"], [True, True], [True, True]]


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.T,
        lambda z: z + z.T,
        lambda z: z @ z,
        lambda z: z @ z.T,
        lambda z: z / jnp.linalg.norm(z),
        lambda z: z + z.sum(1),
        lambda z: z.reshape(2, 8).T.reshape(z.shape),
        lambda z: z.reshape(2, 8).cumsum(1).reshape(z.shape),
        lambda z: lax.reshape(z, z.shape, (1, 0)),
        lambda z: convolve(z[None], CUBE)[0],
        lambda z: lax.fori_loop(0, 2, lambda _, z: z[::-1], z),
    ],
)
def test_coupled_programs_are_rejected(function):
    assert can_restrict(function, MATRIX) == [False, False]


def test_coupling_without_a_derivative_is_rejected():
    assert can_restrict(lambda z: z * (z.max() > 0), MATRIX) == [False, True]


def test_coupling_in_a_custom_derivative_is_rejected():
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), ()), lambda _, cotangent: (cotangent[::-1],))
    assert can_restrict(function, MATRIX) == [True, False]


def test_constant_serves_as_weight_and_as_injection():
    matrix = jnp.asarray(MATRIX)
    assert_restriction_matches(lambda z: jnp.tanh(z @ matrix + matrix) * matrix.T, MATRIX + 1)


def test_constants_are_gathered_outside_the_program():
    transition, z = stage(lambda z: jnp.tanh(z @ MATRIX + CUBE[0]), MATRIX)
    restricted = restrict_samples(transition, z)(jnp.array([2, SIZE + 1]))
    assert list_primitives(restricted) == list_primitives(transition)
    constants = {x.shape: x for x in restricted.constants}
    np.testing.assert_array_equal(constants[SIZE, SIZE], MATRIX)
    np.testing.assert_array_equal(constants[2, SIZE], CUBE[0, [2, SIZE - 1]])


def test_mlp_with_several_state_leaves():
    first, second = sample_normal(3, 8), sample_normal(8, 3)

    def apply_mlp(z):
        hidden = jax.nn.gelu(z["vector"] @ first + z["scalar"][:, None])
        return {"vector": hidden @ second, "scalar": hidden.mean(1), "constant": jnp.arange(5.0)}

    z = {"vector": sample_normal(5, 3), "scalar": sample_normal(5), "constant": sample_normal(5)}
    assert_restriction_matches(apply_mlp, z)


def test_convolutional_network_between_layout_and_rewrites():
    x, kernel = sample_normal(6, 6, 6, 6), sample_normal(6, 6, 3, 3, scale=0.1)

    def apply_network(z):
        groups = convolve(jax.nn.relu(convolve(z, kernel) + x), kernel).reshape(len(z), 2, -1)
        return jax.nn.standardize(groups).reshape(z.shape)

    @jax.jit
    def compute_outputs(z, indices):
        transition, moved, _ = stage(apply_network, z)[0].optimize_layout(z, 1)
        transitions, subset = [transition, transition.jacobian_transpose(moved)], moved[indices]
        restricted = [restrict_samples(t, moved)(indices) for t in transitions]
        actual = [t.apply_rewrites(subset)(subset) for t in restricted]
        return actual, [t(moved)[indices] for t in transitions]

    assert_close(*compute_outputs(sample_normal(*x.shape, seed=1), INDICES))


@pytest.mark.parametrize("is_pre_norm", [False, True])
def test_causal_attention_block(is_pre_norm):
    weight = sample_normal(SIZE, 3 * SIZE, scale=0.5)

    def apply_block(z):
        hidden = jax.nn.standardize(z + CUBE) if is_pre_norm else z + CUBE
        heads = [x.reshape(SIZE, SIZE, 2, 2) for x in jnp.split(hidden @ weight, 3, -1)]
        output = z + jax.nn.dot_product_attention(*heads, is_causal=True).reshape(z.shape) @ MATRIX
        return output if is_pre_norm else jax.nn.standardize(output)

    assert_restriction_matches(apply_block, sample_normal(*CUBE.shape))


def test_restriction_under_shard_map():
    def compare_shards(z, indices):
        function = jax.checkpoint(lambda z: jnp.tanh(z @ MATRIX + CUBE[0]))
        return compare_on_subset(function, z, indices)

    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    compare = jax.shard_map(compare_shards, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert_close(*jax.jit(compare)(sample_normal(2 * SIZE, SIZE), np.array([3, 0, 1, 2])))


def test_collectives_are_rejected():
    def analyze_transition(z):
        assert restrict_samples(*stage(lambda z: lax.pmean(z, "data"), z)) is None

    jax.vmap(analyze_transition, axis_name="data")(CUBE)


def test_side_effects_are_rejected():
    def print_state(z):
        jax.debug.print("{}", z)
        return z

    assert restrict_samples(*stage(print_state, MATRIX)) is None


@pytest.mark.parametrize("shape", [(), (1, 4), (0, 4), jax.export.symbolic_shape("batch, 4")])
def test_states_without_several_samples_are_rejected(shape):
    assert can_restrict(jnp.tanh, jax.ShapeDtypeStruct(shape, "float32")) == [False, False]


def test_explicit_sharding_is_rejected():
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))):
        assert can_restrict(jnp.tanh, jax.device_put(MATRIX, P("data"))) == [False, False]
