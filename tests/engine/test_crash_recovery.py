"""Recovery from SIGKILL, interrupts, full disks, corrupted files and concurrent writers."""

import gc
import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import (
    assert_trees_equal,
    create_small_model,
    fit,
    format_csv,
    interrupt_after_dispatches,
    make_cyclic_histories,
)

import jaxrec
from jaxrec import InputError, checksums, filesystem
from jaxrec.cli import main
from jaxrec.engine import checkpointing
from jaxrec.engine.progress import ProgressBar
from jaxrec.serving import serialization
from jaxrec.serving.array_store import load_arrays
from jaxrec.training import gradient

TRAIN = "train log.csv --model fpmc --set dim=8,batch_size=24 --patience 1000"
MIN_KILLS, MAX_KILLS = 15, 80


def run_command_in_child(command, directory, training_started, max_file_bytes=None):
    """Runs in a child process, checkpointing as often as possible. Closes `training_started` at the first save."""
    gc.disable()  # A collection would copy every page that is shared with the fork server.
    os.chdir(directory)
    sys.stderr = Path("errors").open("w", buffering=1)  # noqa: SIM115
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", str(Path(directory).parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    patch = pytest.MonkeyPatch()
    patch.setattr(gradient, "MAX_BLOCK_STEPS", 4)
    patch.setattr(checkpointing, "MID_EPOCH_INTERVAL_SECONDS", 0)
    patch.setattr(checkpointing, "MAX_OVERHEAD_FRACTION", 1e9)
    save_if_due = checkpointing.Checkpointer.save_if_due

    def notify_and_save(*args, **kwargs):
        training_started.close()
        save_if_due(*args, **kwargs)

    patch.setattr(checkpointing.Checkpointer, "save_if_due", notify_and_save)
    if max_file_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    main(command.split())


@pytest.fixture
def start_command(tmp_path, monkeypatch):
    """A function that starts a command in a child process, and waits until it is training or has exited."""
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text(format_csv(make_cyclic_histories(user_count=60)))
    # The fork server has imported everything, but has not started JAX's threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["jaxrec.experiments.runner", "jaxrec.cli", "orbax.checkpoint", "duckdb", "pytest"]
    )
    children = []

    def start_command(command, **kwargs):
        receiver, training_started = context.Pipe(duplex=False)
        children.append(
            context.Process(
                target=run_command_in_child, args=(command, tmp_path, training_started), kwargs=kwargs
            )
        )
        children[-1].start()
        training_started.close()
        assert receiver.poll(200)
        return children[-1]

    yield start_command
    for child in children:
        child.kill()


def wait_for_exit(child):
    child.join(200)
    return child.exitcode


def load_checkpoint_arrays(directory):
    return load_arrays(Path(directory, "checkpoints/fit/arrays"))


def test_resume_after_sigkill_matches_uninterrupted_run(start_command):
    rng, kill_count, staging_directories = np.random.default_rng(0), 0, set()
    assert wait_for_exit(start_command(f"{TRAIN} --epochs 1 --out model")) == 0
    child, start_time = start_command(f"{TRAIN} --epochs 2 --out model --resume"), time.monotonic()
    assert wait_for_exit(child) == 0
    epoch_seconds, epochs = time.monotonic() - start_time, 3
    while kill_count < (MIN_KILLS if ".fit.jaxrec-next" in staging_directories else MAX_KILLS):
        child = start_command(f"{TRAIN} --epochs {epochs} --out model --resume")
        if kill_count < MIN_KILLS:
            child.join(rng.uniform(0, 1.2 * epoch_seconds))
        else:  # No random kill has interrupted a save, so aim at one.
            while child.is_alive() and not Path("model/checkpoints/.fit.jaxrec-next").exists():
                child.join(0.001)
        child.kill()
        assert wait_for_exit(child) in (0, -signal.SIGKILL), Path("errors").read_text()
        kill_count += child.exitcode != 0
        staging_directories |= {path.name for path in Path().rglob(".*.jaxrec-next")}
        recommender = jaxrec.load("model")
        assert recommender.record["epochs"] in (epochs - 1, epochs)
        epochs = recommender.record["epochs"] + 1
    assert ".fit.jaxrec-next" in staging_directories  # At least one kill interrupted a save.
    for out in ("model", "uninterrupted"):
        assert wait_for_exit(start_command(f"{TRAIN} --epochs {epochs} --out {out} --resume")) == 0
    assert_trees_equal(jaxrec.load("model").params, jaxrec.load("uninterrupted").params)
    assert_trees_equal(load_checkpoint_arrays("model"), load_checkpoint_arrays("uninterrupted"))
    assert not list(Path().rglob(".*jaxrec*"))


@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_saves_a_checkpoint_and_exits(start_command, signal_number, expected_status):
    child = start_command(f"{TRAIN} --epochs 1000 --out model")
    os.kill(child.pid, signal_number)
    assert wait_for_exit(child) == expected_status
    assert "repeat the command with --out model --resume" in Path("errors").read_text()
    loop_state = json.loads(Path("model/checkpoints/fit/checkpoint.json").read_text())["run"]
    assert loop_state["curve"] or loop_state["place"][0]


@pytest.mark.parametrize("name", ["gru4rec", "bpr", "autorec"])
def test_mid_epoch_resume_is_exact(name, tmp_path, monkeypatch):
    monkeypatch.setattr(gradient, "MAX_BLOCK_STEPS", 1)
    train = jaxrec.Interactions.from_sequences(make_cyclic_histories(64))
    arguments = {"epochs": 2, "checkpoint": tmp_path / "state"}
    expected = fit(create_small_model(name, batch_size=8), train, epochs=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_dispatches(patch, 1)
        fit(create_small_model(name, batch_size=8), train, **arguments)
    assert json.loads((tmp_path / "state/checkpoint.json").read_text())["run"]["place"][0] == 4
    resumed = fit(create_small_model(name, batch_size=8), train, resume=True, **arguments)
    assert_trees_equal(resumed.params, expected.params)
    assert [x["loss"] for x in resumed.record["curve"]] == [x["loss"] for x in expected.record["curve"]]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_second_signal_is_not_deferred(tmp_path):
    def interrupt_twice(epoch):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The second SIGINT was deferred.")

    with pytest.raises(KeyboardInterrupt):
        fit(
            jaxrec.Popularity(),
            jaxrec.Interactions.from_sequences(make_cyclic_histories()),
            checkpoint=tmp_path / "state",
            callbacks=[interrupt_twice],
        )


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


FAILING_SAVES_SCRIPT = """
import resource, shutil, signal, time
from pathlib import Path
import numpy as np
from jaxrec.serving.array_store import save_arrays

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
rng = np.random.default_rng(0)
for attempt in range(20):
    (directory := Path(str(attempt))).mkdir()
    try:
        save_arrays(directory / "arrays", {f"a{n}": rng.random((60, 400 * n), np.float32) for n in range(1, 13)})
    except OSError:
        shutil.rmtree(directory)
time.sleep(0.5)
"""


def test_failed_save_leaves_no_pending_writes(tmp_path):
    subprocess.run(
        [sys.executable, "-B", "-c", FAILING_SAVES_SCRIPT], cwd=tmp_path, capture_output=True, check=True
    )
    assert not list(tmp_path.iterdir())


def test_write_failure_is_reported_and_preserves_the_saved_model(start_command):
    train = "train log.csv --model ials --set dim=64 --epochs 2 --out model"
    assert wait_for_exit(start_command(train)) == 0
    before = read_files("model")
    assert wait_for_exit(start_command(f"{train} --seed 1", max_file_bytes=20_000)) == 2
    assert Path("errors").read_text().splitlines()[-1].endswith("model/checkpoints/fit: File too large.")
    assert read_files("model") == before


def test_full_disk_is_not_reported_as_out_of_memory(run_cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    assert run_cli("train log.csv --model ials --epochs 1 --out model", status=2).endswith(
        "No space left on device.\n"
    )


def test_failure_to_save_the_model_preserves_the_new_checkpoint(run_cli):
    train = "train log.csv --model ials --epochs 2 --out model --seed"
    run_cli(train, 1)
    with mock.patch.object(serialization, "_write_files", side_effect=OSError(28, "No space left on device")):
        assert "No space left" in run_cli(train, 2, status=2)
    assert run_cli(f"{train} 2 --resume --json")["resumed_at"] == 2


def test_sigint_saves_a_checkpoint_when_stderr_is_a_broken_pipe(tmp_path, monkeypatch):
    def raise_broken_pipe(*_, **__):
        raise BrokenPipeError

    def interrupt(epoch):
        if epoch.epoch == 3:
            patch.setattr(
                os,
                "write",
                lambda fd, data, write=os.write: raise_broken_pipe() if fd == 2 else write(fd, data),
            )
            patch.setattr(ProgressBar, "report", raise_broken_pipe)
            signal.raise_signal(signal.SIGINT)

    train = jaxrec.Interactions.from_sequences(make_cyclic_histories())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fit(create_small_model("ials"), train, checkpoint=tmp_path / "state", callbacks=[interrupt])
    assert len(json.loads((tmp_path / "state/checkpoint.json").read_text())["run"]["curve"]) == 4


def test_second_process_cannot_use_a_locked_directory(start_command):
    first = start_command(f"{TRAIN} --epochs 1000 --out model")
    assert wait_for_exit(start_command("train log.csv --model popularity --out model")) == 2
    with pytest.raises(InputError, match=r"Another run is using .*model"):
        fit(jaxrec.Popularity(), jaxrec.read("log.csv")).save("model")
    with pytest.raises(InputError, match="Another run is using"):
        fit(jaxrec.Popularity(), jaxrec.read("log.csv"), checkpoint="model/checkpoints/fit")
    assert first.is_alive()
    first.kill()
    first.join()
    assert wait_for_exit(start_command("train log.csv --model popularity --out model")) == 0


def test_second_thread_cannot_use_a_locked_directory(tmp_path):
    errors = []

    def try_to_lock():
        with pytest.raises(InputError) as caught, filesystem.lock_directory(tmp_path / "model"):
            pass
        errors.append(str(caught.value))

    with filesystem.lock_directory(tmp_path / "model"), filesystem.lock_directory(tmp_path / "model"):
        thread = threading.Thread(target=try_to_lock)
        thread.start()
        thread.join()
    assert "Another run" in errors[0]


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "changed": lambda path: path.write_bytes(
        bytes(x ^ (index == 5) for index, x in enumerate(path.read_bytes()))
    ),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_of_any_file_is_reported(run_cli, corruption):
    train = "train log.csv --model ials --set dim=4 --epochs 1 --out"
    run_cli(train, "intact")
    for path in (path for path, content in read_files("intact").items() if content):
        shutil.rmtree("model", ignore_errors=True)
        shutil.copytree("intact", "model")
        CORRUPTIONS[corruption](Path("model", *path.parts[1:]))
        before = read_files("model")
        if "checkpoints" in path.parts:
            message = run_cli(train, "model", "--resume", status=2)
        else:
            message = run_cli("recommend model --history 1", status=2)
        assert any(
            fragment in message for fragment in ("is damaged", "no model.json", "other than a checkpoint")
        ), path
        assert read_files("model") == before


def test_edited_option_or_id_is_reported(run_cli):
    run_cli("train log.csv --model ials --set dim=4 --epochs 1 --out model")
    for name, old, new in (
        ("vocabularies.json", '"1", "2"', '"2", "1"'),
        ("model.json", '"remove"', '"keep"'),
    ):
        path, original = Path("model", name), Path("model", name).read_text()
        path.write_text(original.replace(old, new))
        assert f"{name} has changed since it was saved" in run_cli("recommend model --history 1", status=2)
        path.write_text(original)


def test_newer_checkpoint_format_is_rejected(run_cli):
    run_cli("train log.csv --model popularity --out model")
    path = Path("model/checkpoints/fit/checkpoint.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    assert "Upgrade jaxrec" in run_cli("train log.csv --model popularity --out model --resume", status=2)


def test_loading_runs_no_code_even_with_forged_checksums(run_cli):
    class RunsCodeOnUnpickling:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    run_cli("train log.csv --model popularity --out model")
    np.savez("model/histories.npz", item_counts=np.array([RunsCodeOnUnpickling()], object))
    Path("model", checksums.MANIFEST_NAME).unlink()
    checksums.write_manifest(Path("model"))
    assert "allow_pickle" in run_cli("recommend model --history 1", status=2)
    assert not Path("executed").exists()


def test_load_during_a_concurrent_save_returns_the_new_model(tmp_path, monkeypatch):
    old, new = (
        fit(jaxrec.Popularity(), jaxrec.Interactions.from_sequences([x]))
        for x in (["a", "b", "b"], ["c", "c", "d"])
    )
    old.save(tmp_path / "model")
    load = serialization.load_arrays

    def load_after_concurrent_save(path):
        monkeypatch.setattr(serialization, "load_arrays", load)
        new.save(tmp_path / "model")
        return load(path)

    monkeypatch.setattr(serialization, "load_arrays", load_after_concurrent_save)
    assert jaxrec.load(tmp_path / "model").recommend().items == ["c", "d"]
