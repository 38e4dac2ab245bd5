"""Settings that reduce the time that tests spend compiling, which exceeds the time that they spend computing."""

import gc
import os
from pathlib import Path

import jax

MEMORY_MAPS = Path("/proc/self/maps")
MAX_MEMORY_MAPS = 30_000  # Linux allows a process 65,530, and each compiled kernel takes several.
# The MLIR emitters take three times as long as the legacy ones. An unknown flag would abort another release.
JAX_0_10_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

_executables = {}


def minimize_compile_time():
    """Configures this process and its children, unless JAX_DISABLE_MOST_OPTIMIZATIONS=0 asks for the defaults."""
    if os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "0":
        return
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):
        if JAX_0_10_FLAGS not in (flags := os.environ.get("XLA_FLAGS", "")):
            os.environ["XLA_FLAGS"] = f"{JAX_0_10_FLAGS} {flags}"
        _share_executables()


def _share_executables():
    """Compiles identical programs once, although they were traced from different functions.

    JAX still reports a compilation event for each, so tests that count compilations are unaffected.
    """
    from jax._src import cache_key, compiler

    compile_program = compiler.compile_or_get_cached

    def compile_once(backend, module, devices, options, host_callbacks, *args):
        if host_callbacks:
            return compile_program(backend, module, devices, options, host_callbacks, *args)
        key = cache_key.get(module, devices, options, backend)
        if key not in _executables:
            _executables[key] = compile_program(backend, module, devices, options, host_callbacks, *args)
        return _executables[key]

    compiler.compile_or_get_cached = compile_once


def limit_memory_maps():
    """Frees all compiled code if the process has more than `MAX_MEMORY_MAPS`."""
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
        _executables.clear()
        jax.clear_caches()
        gc.collect()
