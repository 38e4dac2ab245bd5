"""Writing to a full disk, which a limit on the file size simulates, and to other restricted destinations."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import create_random_recommender, make_cyclic_histories

import jaxrec
from jaxrec.cli import outputs

WRITE_OUTPUTS = """
import resource
from pathlib import Path
from jaxrec import InputError
from jaxrec.cli.outputs import write_rows

# One row overflows only the final file, and many rows overflow the temporary ones too.
for limit, row_count in ((100, 1), (4000, 1), (4000, 5000)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for name in ["top.xlsx"] + ["top.parquet"] * (limit < 4000 or row_count > 1):
        try:
            write_rows({"item": str}, ([f"item {row}"] for row in range(row_count)), Path(name))
        except InputError as error:
            print(error)
"""


def test_full_disk_raises_a_one_line_error_and_leaves_no_file(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", WRITE_OUTPUTS], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stderr == ""
    lines = result.stdout.splitlines()
    assert len(lines) == 5
    assert all(line.startswith("Cannot write") and line.endswith("File too large.") for line in lines)
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_stdout_on_a_full_disk_prints_a_one_line_error():
    with Path("/dev/full").open("w") as stdout:
        command = [sys.executable, "-m", "jaxrec", "--version"]
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (
        2,
        "Error: Cannot write the output: No space left on device.\n",
    )


def test_failed_export_preserves_the_previous_export(tmp_path, monkeypatch):
    recommender = create_random_recommender(
        jaxrec.FMC(dim=4), jaxrec.Interactions.from_sequences(make_cyclic_histories(20))
    )
    monkeypatch.setattr(np, "memmap", lambda *_, **__: pytest.fail("A full disk would raise SIGBUS."))
    jaxrec.export(recommender, tmp_path)
    assert json.loads((tmp_path / "export.json").read_text())["jax_version"] == jax.__version__
    assert np.load(tmp_path / "users.npy").shape == (20, 4)
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array_header_1_0", raise_disk_full)
    with pytest.raises(jaxrec.InputError, match=r"Cannot write.*No space left"):
        jaxrec.export(recommender, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_output_url_raises():
    with pytest.raises(jaxrec.InputError, match="only local paths"):
        outputs.check_output_path(Path("gs://bucket/top.csv"))


def test_tuning_study_creates_no_symlink(tmp_path, monkeypatch):
    """Ordinary Windows accounts cannot create one."""
    from jaxrec.experiments import tuning

    monkeypatch.setattr("os.symlink", lambda *_: pytest.fail("A symlink was created."))
    assert tuning._open_study(tmp_path, {}, 1, 0).study_name == "jaxrec"
