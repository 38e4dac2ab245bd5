import gc
import json
import os
import signal
from pathlib import Path

import compilation_settings
import jax
import pytest
from helpers import format_csv, make_cyclic_histories

from jaxrec.cli import main


def pytest_configure(config):
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Cached code can crash on several CPU devices.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore SIGINT.
    # Every test shards its batches, as it would on a host with several chips.
    jax.config.update("jax_num_cpu_devices", 4)
    if jax.__version_info__ >= (0, 12):  # Each interpreted warpgroup blocks a thread of XLA's pool.
        os.environ["PJRT_NPROC"] = "8"
    if config.option.markexpr != "gpu":  # The other tests expect a CPU's exact arithmetic.
        jax.config.update("jax_platforms", "cpu")
        compilation_settings.minimize_compile_time()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The explicit groups are short, so running them last lets the workers finish together.
    items.sort(key=lambda item: item.get_closest_marker("xdist_group") is not None)
    # The tests of one file run on one worker, where they share fitted models and compiled code.
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    # Tracing allocates many objects, so at the default thresholds the collector takes a tenth of the time.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU, and `-m gpu`")


def pytest_runtest_makereport(call):
    if call.duration > 0.2:  # A shorter test compiled little, and counting the maps takes milliseconds.
        compilation_settings.limit_memory_maps()


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a file in `tmp_path`, and returns the path."""

    def write_file(content, name="log.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command in a directory with `log.csv`, and returns stdout, or stderr on failure."""
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text(format_csv(make_cyclic_histories()))

    def run_cli(command, *arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*command.split(), *map(str, arguments)])
        stdout, run_cli.err = capsys.readouterr()
        assert exit_info.value.code == status, run_cli.err
        return run_cli.err if status else json.loads(stdout) if "--json" in command else stdout

    return run_cli
