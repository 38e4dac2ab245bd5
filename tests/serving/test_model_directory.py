import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import fit, make_cyclic_histories

import jaxrec
from jaxrec import InputError, Interactions, Popularity


def fit_popularity(*items):
    return fit(Popularity(), Interactions.from_sequences([items]))


@pytest.fixture
def model_directory(tmp_path):
    fit_popularity("old").save(tmp_path / "model")
    return tmp_path / "model"


def test_save_replaces_model_and_preserves_mode_and_other_files(model_directory):
    (model_directory / "notes.txt").write_text("user notes")
    model_directory.chmod(0o700)
    fit_popularity(7).save(model_directory)
    assert model_directory.stat().st_mode & 0o777 == 0o700
    assert jaxrec.load(model_directory).recommend().items == [7]
    assert (model_directory / "notes.txt").read_text() == "user notes"
    assert [path.name for path in model_directory.parent.iterdir()] == ["model"]


@pytest.mark.parametrize("name", ["thesis.tex", "model.json"])
def test_save_does_not_overwrite_other_directories(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name, tmp_path / name / "inside"):
        with pytest.raises(InputError, match=r"not a saved model|Cannot write"):
            fit_popularity("a").save(path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_full_disk_preserves_previous_model(model_directory, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        fit_popularity("new").save(model_directory)
    assert jaxrec.load(model_directory).recommend().items == ["old"]
    assert [path.name for path in model_directory.parent.iterdir()] == ["model"]


@pytest.mark.parametrize(("rename_count", "expected"), [(0, "old"), (1, "old"), (2, "new")])
def test_crash_between_renames_preserves_a_complete_model(
    model_directory, monkeypatch, rename_count, expected
):
    (model_directory / "notes.txt").write_text("user notes")
    rename, remaining_renames = Path.rename, iter(range(rename_count))

    def rename_or_interrupt(source, target):
        if next(remaining_renames, None) is None:
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_or_interrupt)
        fit_popularity("new").save(model_directory)
    assert jaxrec.load(model_directory).recommend().items == [expected]
    fit_popularity("newest").save(model_directory)
    assert (model_directory / "notes.txt").read_text() == "user notes"


def test_newer_format_raises(model_directory):
    manifest = model_directory / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    for action in (fit_popularity("new").save, jaxrec.load):
        with pytest.raises(InputError, match="Upgrade jaxrec"):
            action(model_directory)


def measure_peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_host_memory_is_linear_in_event_count(write_file, tmp_path):
    def measure_peaks(user_count):
        items = np.random.default_rng(0).integers(0, user_count, (user_count, 5))
        path = write_file("".join(f"{user} {' '.join(map(str, row))}\n" for user, row in enumerate(items)))
        split = jaxrec.split(jaxrec.read(path), "last")
        recommender = fit(Popularity(), split.train)
        recommender.save(tmp_path / "model")
        jaxrec.evaluate(recommender, split.test)
        actions = (
            lambda: jaxrec.read(path),
            lambda: jaxrec.load(tmp_path / "model"),
            lambda: jaxrec.evaluate(recommender, split.test),
        )
        return np.array([measure_peak_bytes(action) for action in actions])

    assert (measure_peaks(32_000) < 5 * measure_peaks(8000)).all()  # user_count * item_count grows 16 times.


def test_save_and_load_log_no_warning(tmp_path, caplog):
    fit(jaxrec.Popularity(), jaxrec.Interactions.from_sequences(make_cyclic_histories())).save(
        tmp_path / "model"
    )
    jaxrec.load(tmp_path / "model")
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]
