"""Compiles each model's training step for a GPU that need not be present, and counts launches and bytes.

It needs `jax[cuda13]`, but no device and no driver. From JAX 0.12 on, only a device compiles the cuDNN softmax.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gpu
import hlo_costs
import interfaces
import jax
import results_file
import sweeps
import workloads
from jax.experimental import topologies

import jaxrec
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import Hardware

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",  # The tests enable it, and it would change the measured code.
    "MOSAIC_GPU_DUMP_PTXAS": "1",
}
# Autotuning needs a device. Without CUDA graphs, each launch stays an instruction of its loop.
GPU_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_command_buffer": "",
}


class Chip(NamedTuple):
    name: str
    capability: int
    multiprocessor_count: int
    shared_kib: int
    cache_mib: int
    bytes_per_second: float
    clock_ghz: float


CHIPS = {
    "h100": Chip("NVIDIA H100 80GB HBM3", 9, 132, 228, 50, 3.35e12, 1.98),
    "a100": Chip("NVIDIA A100-SXM4-80GB", 8, 108, 164, 40, 2.04e12, 1.41),
}


def describe_chip(chip: Chip) -> str:
    """Returns XLA's `GpuTargetConfigProto` as text."""
    fields = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": (chip.shared_kib - 1) << 10,
        "shared_memory_per_core": chip.shared_kib << 10,
        "core_count": chip.multiprocessor_count,
        "fpus_per_core": 128 if chip.capability > 8 else 64,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "memory_bandwidth": int(chip.bytes_per_second),
        "l2_cache_size": chip.cache_mib << 20,
        "clock_rate_ghz": chip.clock_ghz,
        "device_memory_size": 80 << 30,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "cuda_compute_capability": f"{{ major: {chip.capability} }}",
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    versions = 'platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 }'
    return f'gpu_device_info {{ {device} }} {versions} device_description_str: "{chip.name}"'


def create_compile_only_devices(target: str) -> Devices:
    """Returns one device of `target`, for which learners build their programs but hold no arrays."""
    chip = CHIPS[target]
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=describe_chip(chip), topology="1x1x1"
    )

    class CompileOnlyDevices(Devices):
        hardware, memory = Hardware("gpu", chip.capability), 80 << 30

        def replicate(self, tree: Any) -> Any:
            return tree

        put_shards = replicate

        def create(self, function: Callable, *arguments: Any) -> Any:
            return jax.eval_shape(function, *arguments)

    return CompileOnlyDevices(topology.devices[:1], shard_tables=False)  # Their memory cannot be queried.


def create_case(name: str) -> tuple[Any, jaxrec.Interactions]:
    """Returns the model and the interactions of a shape of `gpu.py`, or of a model with no options."""
    if name in gpu.SHAPES:
        shape = gpu.SHAPES[name][0]
        return gpu.create_paper_model(shape), gpu.create_interactions(shape, 64)
    if name in ("default", "default-scan"):  # With the sizes of MovieLens 1M.
        train = workloads.create_sequences(3416, 164, 6040)
        model = jaxrec.NextItNet() if name == "default" else jaxrec.GatedScan()
        return model.resolve(train, "remove"), train
    if name == "gru4rec-480":
        return jaxrec.GRU4Rec(**gpu.GRU4REC_OPTIONS), workloads.create_sequences(
            gpu.GRU4REC_ITEMS, 4, 100_000
        )
    if name.endswith("-20m"):
        return jaxrec.MODELS[name.removesuffix("-20m")](dim=64), sweeps.create_pairs(*gpu.PAIRS)
    return jaxrec.MODELS[name](), interfaces.create_skewed_interactions(*interfaces.SIZES["large"])


def compile_case(target: str, name: str) -> dict[str, Any]:
    """Returns the costs of one step; an empty dictionary if the model trains on the host or through members."""
    devices, key = create_compile_only_devices(target), jax.random.key(0)
    model, train = create_case(name)
    learner = model.learner(train, devices)
    if not hasattr(learner, "lower"):
        return {}
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices.members, ("batch",)), jax.P())
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), learner.init(key)
    )
    start_time = time.perf_counter()
    compiled = learner.lower(state, key).compile(GPU_OPTIONS)
    seconds, module = time.perf_counter() - start_time, hlo_costs.Module(compiled.as_text())
    cost = module.compute_step_cost() if hasattr(learner, "blocks") else module.compute_total_cost()
    return {
        "compile_seconds": seconds,
        "launches": cost.launch_count,
        "megabytes": cost.byte_count / 1e6,
        "scratch_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20,
        "kernels": {
            kind: x for kind, x in learner.describe().items() if kind != "device" and isinstance(x, str)
        },
    }


def measure_case(target: str, name: str) -> dict[str, Any]:
    """Runs `compile_case` in a new process, whose output contains the assembler's report on Mosaic kernels."""
    command = [sys.executable, __file__, "--worker", "--targets", target, "--cases", name]
    process = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"Compiling {name} for {target} failed:\n{process.stderr[-4000:]}")
    report = process.stdout + process.stderr
    result = json.loads(re.search(r"^RESULT (.*)", process.stdout, re.M)[1])
    registers, spills = (
        re.findall(x, report) for x in (r"Used (\d+) registers", r"frame, (\d+) bytes spill stores")
    )
    return result and result | {
        "registers": max(map(int, registers), default=None),
        "spilled_bytes": max(map(int, spills), default=None),
    }


def main() -> None:
    cases = [*gpu.SHAPES, "default", "default-scan", "gru4rec-480", "fbgd-20m", "bpr-20m", *jaxrec.MODELS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=CHIPS, default=["h100"])
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "compilation.json")
    arguments, results = parser.parse_args(), []
    if arguments.worker:
        print("\nRESULT", json.dumps(compile_case(*arguments.targets, *arguments.cases)), flush=True)
        return
    print("| target | case | launches | MB moved | registers | spilled bytes | compile s | kernels |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    for target in arguments.targets:
        for name in arguments.cases:
            if result := measure_case(target, name):
                cells = (
                    "{launches} | {megabytes:,.0f} | {registers} | {spilled_bytes} | {compile_seconds:.1f}"
                )
                kernels = ", ".join(f"{kind} {x}" for kind, x in result["kernels"].items())
                print(
                    f"| {target} | {name} | {cells.format(**result).replace('None', '')} | {kernels} |",
                    flush=True,
                )
                results.append({"target": target, "case": name} | result)
                results_file.write_results(arguments.out, results)


if __name__ == "__main__":
    main()
