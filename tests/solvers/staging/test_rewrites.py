"""The selection of rewrites, and the option that disables them."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import silva_jax as sj
from silva_jax.solvers.staging import call_with_rewrites, platforms, stage
from silva_jax.solvers.staging.platforms import detect_platform
from tests.oracles import assert_close
from tests.solvers.staging.programs import apply_staged, convolve, list_primitives, sample_normal

Z, KERNEL = sample_normal(4, 16, 16, 16), sample_normal(16, 32, 3, 3, scale=0.1)


def apply_block(z):
    """Every rewrite applies to this function."""
    hidden = convolve(jnp.concatenate([z, jnp.exp(Z)], 1), KERNEL)
    return jnp.tanh(hidden - hidden.sum(0, keepdims=True))


def test_disabled_rewrites_leave_the_jaxpr_as_written(set_platform):
    set_platform("cpu", has_bfloat16=True)
    expected = [equation.primitive for equation in jax.make_jaxpr(apply_block)(Z).eqns]
    assert stage(apply_block, Z)[0].reduce_precision(Z) is not None
    with sj.disable_rewrites():
        assert stage(apply_block, Z)[0].reduce_precision(Z) is None
        for apply in (apply_staged, call_with_rewrites):
            jaxpr = jax.make_jaxpr(lambda z, apply=apply: apply(apply_block, z))(Z)
            assert [equation.primitive for equation in jaxpr.eqns] == expected


def test_disable_rewrites_is_part_of_the_jit_cache_key():
    function = jax.jit(lambda z: apply_staged(apply_block, z))
    assert "stablehlo.convolution" not in function.lower(Z).as_text()
    with sj.disable_rewrites():
        assert "stablehlo.convolution" in function.lower(Z).as_text()
    assert "stablehlo.convolution" not in function.lower(Z).as_text()


def test_jitted_call_with_rewrites_is_traced_separately_under_stage():
    function = jax.jit(lambda z: call_with_rewrites(apply_block, z))
    assert "stablehlo.convolution" not in function.lower(Z).as_text()
    assert "conv_general_dilated" in list_primitives(stage(function, Z)[0])
    assert "stablehlo.convolution" not in function.lower(Z).as_text()


@pytest.mark.parametrize("apply", [apply_staged, call_with_rewrites])
def test_function_is_retraced_on_every_call(apply):
    options = {}

    def scale_state(z):
        return options["scale"] * z

    for options["scale"] in (2.0, 3.0):
        assert apply(scale_state, jnp.ones(1)) == options["scale"]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_accelerators_keep_native_convolutions_and_sums(platform, set_platform):
    set_platform(platform, has_bfloat16=True)
    transition, z, _ = stage(apply_block, Z)[0].optimize_layout(Z, 1)
    primitives = set(list_primitives(transition.apply_rewrites(z)))
    assert z is Z and {"conv_general_dilated", "reduce_sum"} <= primitives
    assert not primitives & {"concatenate", "exp"}


def test_export_for_several_platforms_is_correct():
    function = jax.jit(lambda z: apply_staged(apply_block, z))
    exported = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])(Z)
    assert "custom_call" not in exported.mlir_module()
    with jax.default_matmul_precision("highest"):
        assert_close(exported.call(Z), jax.jit(apply_block)(Z))


@pytest.mark.parametrize(("capability", "has_bfloat16"), [("7.5", False), ("10.0", True)])
def test_detect_platform_follows_the_default_device(capability, has_bfloat16, monkeypatch):
    cpu, gpu = jax.devices("cpu")[0], SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [cpu if backend == "cpu" else gpu])
    assert detect_platform() == ("gpu", has_bfloat16)
    for device in (cpu, "cpu"):
        with jax.default_device(device):
            assert detect_platform().name == "cpu"


@pytest.mark.parametrize(
    ("cpu_info", "expected"),
    [("flags\t: avx2 avx512_bf16\n", True), ("flags\t: avx2 f16c\n", False), (None, False)],
)
def test_detect_platform_reads_the_cpu_flags(cpu_info, expected, tmp_path, monkeypatch):
    path = tmp_path / "cpuinfo"
    if cpu_info is not None:
        path.write_text(cpu_info)
    monkeypatch.setattr(platforms, "_CPU_INFO_PATH", path)
    with jax.default_device("cpu"):
        assert detect_platform() == ("cpu", expected)
