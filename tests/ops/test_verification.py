"""Kernel verification, on a CPU with fake kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrec.distributed.hardware import Hardware
from jaxrec.ops import verification

HARDWARE = Hardware(device=jax.devices("cpu")[0])


def raise_error(message):
    raise RuntimeError(message)


IMPLEMENTATIONS = {
    "reference": lambda x: 2 * x,
    "correct": lambda x: x + x,
    "incorrect": lambda x: 2.1 * x,
    "non-finite": lambda x: (2 * x).at[0].set(jnp.nan),
    "broken": lambda x: raise_error("no such instruction\nand details"),
}


@pytest.fixture
def select(tmp_path, monkeypatch):
    """Selects among candidates. Each takes `select.seconds`, and the reference one second."""
    monkeypatch.setattr(verification.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(verification, "TIMING_ROUNDS", 1)

    def select(*candidates, size=4):
        def evaluate(name, x):
            select.traced.append(name)
            return x, IMPLEMENTATIONS[name](x)

        durations = iter([select.seconds, 1] * len(candidates))
        monkeypatch.setattr(verification, "_time_call", lambda *arguments: next(durations))
        trial = verification.Trial("doubling", {"size": size}, lambda: (np.ones(size, np.float32),), evaluate)
        return verification.select_implementation(trial, candidates, "reference", HARDWARE)

    select.seconds, select.traced = 0.5, []
    return select


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        ("incorrect", "its results differ from those of reference by 5.0%"),
        ("non-finite", "its results differ from those of reference by nan%"),
        ("broken", "it raised RuntimeError (no such instruction)"),
    ],
)
def test_failing_kernel_falls_back_with_one_warning(select, caplog, candidate, reason):
    assert select(candidate, "correct") == "correct"
    assert caplog.messages == [f"The {candidate} doubling kernel is not used: {reason}."]


def test_slower_kernel_falls_back(select, caplog):
    select.seconds = 2
    assert select("correct") == "reference"
    assert "it takes 2000.000 ms, and reference 1000.000 ms" in caplog.text


@pytest.mark.parametrize(("candidate", "expected"), [("correct", "correct"), ("incorrect", "reference")])
def test_verdict_is_cached_by_shape_class_and_jax_version(select, monkeypatch, candidate, expected):
    assert [select(candidate), select(candidate)] == [expected] * 2
    assert select.traced.count(candidate) == 1
    select(candidate, size=8)
    monkeypatch.setattr(jax, "__version__", "0.0")
    select(candidate)
    assert select.traced.count(candidate) == 3


def test_exception_is_not_cached(select):
    assert [select("broken"), select("broken")] == ["reference"] * 2
    assert select.traced.count("broken") == 2


@pytest.mark.parametrize("content", ["", '{"rej', "[]", "{}"])
def test_corrupt_verdict_is_recomputed(select, tmp_path, content):
    select("incorrect")
    next(tmp_path.glob("kernels/*.json")).write_text(content)
    assert select("incorrect") == "reference"
    assert select.traced.count("incorrect") == 2


def test_environment_variable_disables_kernels(select, monkeypatch):
    monkeypatch.setenv("JAXREC_FUSED_KERNELS", "0")
    assert (select("correct"), select.traced) == ("reference", [])


def test_unwritable_cache_is_ignored(select, tmp_path):
    (tmp_path / "kernels").touch()
    assert select("correct") == "correct"
