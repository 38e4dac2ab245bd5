"""Pickles, forks, subclasses, and model directories that are damaged, remote or being replaced."""

import copy
import multiprocessing
import pickle
import shutil
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
from helpers import create_small_model, fit, make_cyclic_histories, sample_normal

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.models.options import option
from jaxrec.serving import array_store, serialization

DATA = Interactions.from_sequences(make_cyclic_histories(40))
HISTORY = DATA.items.ids[:3].tolist()


@pytest.fixture(scope="module")
def bpr():
    return fit(jaxrec.BPR(dim=4), DATA, epochs=1)


@pytest.fixture
def model_directory(tmp_path):
    fit(jaxrec.Popularity(), DATA).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", ["fmc", "item-knn"])
def test_pickles_and_copies_give_the_same_recommendations(name):
    recommender = fit(create_small_model(name), DATA, epochs=1, devices=jax.devices()[:1])
    expected = recommender.recommend(HISTORY)
    copies = copy.copy(recommender), copy.deepcopy(recommender)
    assert [len(clone.router.devices) for clone in copies] == [1, 1]
    for clone in (*copies, pickle.loads(pickle.dumps(recommender))):
        actual = clone.recommend(HISTORY)
        assert actual.items == expected.items
        assert actual.scores == pytest.approx(expected.scores, abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_worker_raises_error_that_names_spawn(model_directory):
    recommender = jaxrec.load(model_directory)
    calls = [
        (recommender.recommend, (HISTORY,)),
        (recommender.save, (model_directory,)),
        (jaxrec.load, (model_directory,)),
        (jaxrec.fit, (jaxrec.Popularity(), DATA)),
    ]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for function, arguments in calls:
            with pytest.raises(InputError, match="spawn"):
                pool.apply_async(function, arguments).get(timeout=30)


class NegatedQuery(jaxrec.BPR):
    def query(self, user_vectors, other_vectors):
        return -user_vectors


@dataclass(frozen=True, kw_only=True)
class ExtraOption(jaxrec.BPR):
    margin: float = option(1.0, "The margin of the hinge loss.")


@dataclass(frozen=True, kw_only=True)
class HingeLoss(jaxrec.BPR):
    dim: int = option(4, "Number of factors.")

    def margin_loss(self, margin):
        return jnp.maximum(1 - margin, 0)


@pytest.mark.parametrize(("model", "difference"), [(NegatedQuery(), "query"), (ExtraOption(), "margin")])
def test_saving_subclass_that_would_load_as_another_model_raises(bpr, tmp_path, model, difference):
    for saved_model in (model, jaxrec.Ensemble(members=(jaxrec.EASE(), model))):
        with pytest.raises(InputError, match=f"would load as BPR.*{difference}"):
            bpr.with_contents(model=saved_model).save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_subclass_with_custom_loss_loads_as_its_parent(bpr, tmp_path):
    recommender = bpr.with_contents(model=HingeLoss(**bpr.model.options))
    recommender.save(tmp_path / "model")
    loaded = jaxrec.load(tmp_path / "model")
    assert type(loaded.model) is jaxrec.BPR
    assert loaded.recommend(user=1) == recommender.recommend(user=1)


def test_subclass_with_new_name_loads_once_registered(bpr, tmp_path, monkeypatch):
    class Named(NegatedQuery):
        name = "negated"

    recommender = bpr.with_contents(model=Named(**bpr.model.options))
    recommender.save(tmp_path / "model")
    with pytest.raises(InputError, match="Unknown model 'negated'"):
        jaxrec.load(tmp_path / "model")
    monkeypatch.setitem(jaxrec.MODELS, "negated", Named)
    assert jaxrec.load(tmp_path / "model").recommend(user=1) == recommender.recommend(user=1)


@pytest.mark.parametrize("content", [b"", b"{}", b"[", b"\xff\x00", b'{"library": "jaxre"}', None])
@pytest.mark.parametrize("also_damaged", ["SHA256SUMS", "histories.npz"])
def test_model_with_damaged_manifest_is_replaced(model_directory, content, also_damaged):
    manifest = model_directory / "model.json"
    manifest.unlink() if content is None else manifest.write_bytes(content)
    (model_directory / also_damaged).write_bytes(b"")
    fit(jaxrec.Popularity(), Interactions.from_sequences([["new"]])).save(model_directory)
    assert jaxrec.load(model_directory).recommend().items == ["new"]


def test_directory_with_only_matching_file_names_is_not_replaced(model_directory):
    paths = [path for path in model_directory.rglob("*") if path.is_file()]
    for path in paths:
        path.write_text("other")
    with pytest.raises(InputError, match="not a saved model"):
        fit(jaxrec.Popularity(), DATA).save(model_directory)
    assert {path.read_text() for path in paths} == {"other"}


def test_incompatible_orbax_is_not_reported_as_damage(model_directory, monkeypatch):
    monkeypatch.delattr("orbax.checkpoint.PyTreeCheckpointHandler")
    with pytest.raises(InputError, match=r"is intact.*AttributeError.*orbax-checkpoint"):
        jaxrec.load(model_directory)


def test_failed_array_reads_print_nothing(tmp_path, capfd):
    """A concurrent save deletes the files that a load is reading."""
    array_store.save_arrays(
        tmp_path / "arrays", {str(index): sample_normal(10_000, seed=index) for index in range(40)}
    )
    for path in (tmp_path / "arrays").glob("ocdbt.process_*"):
        shutil.rmtree(path)
    for _ in range(5):
        with pytest.raises(Exception, match="Error reading"):
            array_store.load_arrays(tmp_path / "arrays")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("url", ["gs://bucket/model", "s3://bucket/model", "file:///model"])
def test_urls_are_rejected_before_any_file_is_opened(bpr, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(array_store, "_create_checkpointer", lambda: pytest.fail("Orbax was called."))
    recommender = fit(jaxrec.ItemKNN(), DATA)
    actions = [
        recommender.save,
        jaxrec.load,
        lambda path: serialization.reserve_directory(path).__enter__(),
        lambda path: fit(jaxrec.ItemKNN(), DATA, checkpoint=path),
        lambda path: jaxrec.export(bpr, path),
    ]
    for action in actions:
        with pytest.raises(InputError, match="only local paths"):
            action(url)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["train --model ials", "tune --model ials", "compare --models ials,ease"])
def test_commands_reject_a_url_before_training(run_cli, monkeypatch, command):
    monkeypatch.setattr(jaxrec.IALS, "build_learner", lambda *_: pytest.fail("Training started."))
    monkeypatch.setattr(array_store, "_create_checkpointer", lambda: pytest.fail("Orbax was called."))
    assert "only local paths" in run_cli(f"{command} log.csv --out gs://bucket/model", status=2)


def test_any_event_column_survives_save_and_load(tmp_path):
    dwell_times = sample_normal(len(DATA))
    fit(jaxrec.Popularity(), DATA.with_columns(dwell_times=dwell_times)).save(tmp_path / "model")
    columns = jaxrec.load(tmp_path / "model").contents.histories.columns
    assert {name: column.tolist() for name, column in columns.items()} == {
        "dwell_times": dwell_times.tolist()
    }
