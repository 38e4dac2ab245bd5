"""Compares jobs of two processes on 127.0.0.1, each with two devices, with one process that has four."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, create_small_model, fit, format_csv, make_cyclic_histories

import jaxrec
from jaxrec.distributed import multihost

TRAIN = "train log.csv --model nextitnet --set dim=8,blocks=1,length=8,batch_size=7 --json"
CASES = [
    ("nextitnet", {"blocks": 1, "batch_size": 1, "length": 200, "negatives": 8}, True),
    ("gru4rec", {"batch_size": 6}, False),
    ("fmc", {}, True),
    ("bpr", {}, True),
    ("ials", {}, False),
    ("autorec", {}, False),
]


def fit_case(name, options, shard_tables):
    train = jaxrec.Interactions.from_sequences(make_cyclic_histories())
    devices = jaxrec.Devices(shard_tables=shard_tables)
    return fit(create_small_model(name, **options), train, epochs=1, devices=devices)


@pytest.fixture
def start_job(tmp_path, monkeypatch):
    """A function that starts two Python processes with the arguments `build_arguments(address, host_index)`."""
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text(format_csv(make_cyclic_histories()))
    paths = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(jaxrec.__file__).parents[1])])
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}
    started = []

    def start_processes(build_arguments):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        popen_options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "env": environment,
        }
        started.extend(
            subprocess.Popen([sys.executable, *build_arguments(address, host_index)], **popen_options)
            for host_index in (0, 1)
        )
        return started[-2:]

    yield start_processes
    for process in started:
        process.kill()


def format_command(command):
    return lambda address, host_index: (
        f"-m jaxrec {command} --coordinator {address} --hosts 2 --host {host_index}".split()
    )


def wait_for_exit(processes, *expected_statuses):
    outputs = [process.communicate(timeout=400) for process in processes]
    assert tuple(process.returncode for process in processes) == expected_statuses, outputs
    return outputs


def test_every_learner_gives_equal_parameters_on_two_hosts_and_one(start_job):
    processes = start_job(lambda address, host_index: [__file__, address, str(host_index)])
    expected = [fit_case(name, options, False).params for name, options, _ in CASES]
    wait_for_exit(processes, 0, 0)
    for host_index in (0, 1):
        *results, error_message = pickle.loads(Path(f"results{host_index}").read_bytes())
        assert_trees_close(results, expected, 2e-3)
        assert "The hosts differ in their data" in error_message


def test_job_resumes_after_sigterm_to_one_host_and_only_the_primary_reports(start_job, run_cli):
    train = f"{TRAIN} --patience 1000 --epochs"
    primary, secondary = processes = start_job(format_command(f"{train} 1000 --shard-tables --out two"))
    next(line for line in primary.stderr if line.startswith("epoch"))
    secondary.send_signal(signal.SIGTERM)
    wait_for_exit(processes, 130, 143)
    epochs = len(json.loads(Path("two/checkpoints/fit/checkpoint.json").read_text())["run"]["curve"]) + 2
    train = f"{train} {epochs}"
    (stdout, _), (secondary_stdout, secondary_stderr) = wait_for_exit(
        start_job(format_command(f"{train} --shard-tables --out two --resume")), 0, 0
    )
    two_hosts, one_host = json.loads(stdout), run_cli(f"{train} --out one")
    assert (two_hosts["hosts"], two_hosts["devices"], two_hosts["sharded"]) == (2, 4, ["embedding"])
    assert 0 < two_hosts["resumed_at"] < epochs
    assert "epoch" not in secondary_stderr and not secondary_stdout
    assert [x["loss"] for x in two_hosts["curve"]] == pytest.approx(
        [x["loss"] for x in one_host["curve"]], rel=1e-2
    )
    assert jaxrec.load("two").record["test"] == pytest.approx(one_host["test"], abs=0.05)


def test_error_on_the_primary_host_ends_both(start_job):
    Path("existing").write_text("other content")
    (_, primary), (_, secondary) = wait_for_exit(start_job(format_command(f"{TRAIN} --out existing")), 2, 2)
    assert "is not a saved model" in primary
    assert "The primary host has stopped" in secondary


def test_multihost_flags(run_cli, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **kwargs: calls.append((args, kwargs)))
    assert "needs --out" in run_cli("train log.csv --distributed", status=2)
    assert "Pass all of --coordinator" in run_cli("train log.csv --hosts 2 --out model", status=2)
    run_cli("train log.csv --model popularity --distributed --out model")
    assert calls == [((None, None, None), {})]


def test_gathered_rows_are_in_process_order(monkeypatch):
    gathered = np.array([2, 0, 1]), np.array([[20, 21], [0, 1], [10, 11]])
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    monkeypatch.setattr(multihost.multihost_utils, "process_allgather", lambda _: gathered)
    assert multihost.gather_from_hosts([0, 1]).tolist() == [[0, 1], [10, 11], [20, 21]]


def run_worker(address, host_index):
    """Writes the parameters of every case, and the error for data that differs between hosts."""
    multihost.initialize_hosts(address, 2, host_index)
    pytest.MonkeyPatch().setattr("jaxrec.distributed.devices.GATHER_CHUNK_BYTES", 1000)
    results = [jax.device_get(fit_case(*case).params) for case in CASES]
    with pytest.raises(jaxrec.InputError) as error:
        fit(jaxrec.Popularity(), jaxrec.Interactions.from_sequences(make_cyclic_histories(seed=host_index)))
    Path(f"results{host_index}").write_bytes(pickle.dumps([*results, str(error.value)]))


if __name__ == "__main__":
    run_worker(sys.argv[1], int(sys.argv[2]))
