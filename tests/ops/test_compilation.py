"""Whole training steps, compiled for GPUs that are not present."""

import importlib.util

import compilation
import hlo_costs
import jax
import pytest

needs_compiler = pytest.mark.skipif(
    jax.__version_info__ < (0, 11) or not importlib.util.find_spec("jax_cuda13_plugin"),
    reason="needs jax[cuda13] 0.11 or later",
)

MODULE = """
%lookup (table: f32[1000,8], indices: s32[4]) -> f32[4,8] {
  %table = f32[1000,8]{1,0} parameter(0)
  %indices = s32[4]{0} parameter(1)
  ROOT %rows = f32[4,8]{1,0} gather(%table, %indices), offset_dims={1}
}

%step (carry: (f32[1000,8], s32[4])) -> bf16[4,8] {
  %a = f32[1000,8]{1,0} get-tuple-element(%carry), index=0
  %b = s32[4]{0} get-tuple-element(%carry), index=1
  %c = f32[4,8]{1,0} fusion(%a, %b), kind=kLoop, calls=%lookup
  %d = f32[9]{0} custom-call(), custom_call_target="AllocateBuffer"
  ROOT %e = (bf16[4,8]{1,0}, s8[4096]{0}) custom-call(%c), custom_call_target="__cublas$gemm"
}

ENTRY %main (x: s32[4]) -> s32[4] {
  %x = s32[4]{0} parameter(0)
  %y = s32[4]{0} copy(%x)
  ROOT %z = s32[4]{0} while(%y), body=%step, backend_config={"known_trip_count":{"n":"10"}}
}
"""


def test_costs_count_gathered_rows_and_loop_iterations():
    module, step_bytes = hlo_costs.Module(MODULE), (128 + 16 + 128) + (128 + 64)
    assert module.compute_step_cost() == (2, step_bytes)
    assert module.compute_total_cost() == (1 + 10 * 2, 32 + 10 * step_bytes)


@needs_compiler
@pytest.mark.parametrize(
    ("case", "kernels", "max_launches"),
    [
        ("ml-1m", {"softmax": "hopper", "convolution": "hopper"}, 110),
        ("default", {"softmax": "plain", "convolution": "hopper", "recurrence": "hopper"}, 260),
        ("wide", {"softmax": "hopper", "convolution": "hopper"}, 130),
        ("gated-scan", {"softmax": "hopper", "recurrence": "hopper"}, 270),
    ],
)
def test_kernels_compile_for_an_h100(case, kernels, max_launches):
    result = compilation.measure_case("h100", case)
    assert result["kernels"] == kernels
    assert 30 < result["launches"] <= max_launches
    assert result["spilled_bytes"] <= 64


@needs_compiler
def test_the_step_compiles_for_an_a100():
    assert compilation.measure_case("a100", "default")["kernels"] == {
        "softmax": "plain",
        "convolution": "xla",
        "recurrence": "xla",
    }
