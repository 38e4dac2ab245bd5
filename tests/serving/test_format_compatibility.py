"""Models and checkpoints that earlier releases saved must load, and give the results that they gave then.

`tests/saved` holds the archives of each format, which are never changed. Run this file to create the archive
of a new format.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    create_small_model,
    fit,
    format_csv,
    make_context_data,
    make_cyclic_histories,
    make_rating_data,
)

import jaxrec
from jaxrec.serving import serialization

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "saved"
MODELS_BY_DATASET = {
    "sequences": "nextitnet gated-scan sasrec grurec gru4rec caser fmc fpmc fossil ials wals eals bpr prfm "
    "boostfm gbpr social-bpr geobpr climf item-knn user-knn ease last-item-knn session-popularity popularity "
    "ensemble",
    "context": "fbgd lambdafm icd pitf tfmap deepfm",
    "ratings": "mf autorec fm rbm",
}
# Maps the directory of a saved model to its registry name, its training data and its options.
SAVED_MODELS = {
    name: (name, dataset, {}) for dataset, names in MODELS_BY_DATASET.items() for name in names.split()
} | {
    "nextitnet-user": ("nextitnet", "sequences", {"use_user": True, "tied": False, "block": "a"}),
    # In format 1, this model and the checkpoint of bpr hold rho=0.5, which sampler="uniform" ignores.
    "bpr-inapplicable-option": ("bpr", "sequences", {}),
}
CHECKPOINTED_MODELS = ["nextitnet", "gru4rec", "fpmc", "ials", "fbgd", "bpr", "fm", "autorec", "item-knn"]


def compute_results(recommender):
    """Returns [items, scores] for a user, for a history and, if the model predicts ratings, for three pairs."""
    user, items = recommender.users.ids[3], recommender.items.ids[[1, 2, 14]].tolist()
    request = {"context": {"when": "night"}} if "context" in recommender.contents.side_information else {}
    tops = [recommender.recommend(k=5, **request, **query) for query in ({"user": user}, {"history": items})]
    ratings = (
        [[items, recommender.predict(user, items).tolist()]] if recommender.model.predicts_ratings else []
    )
    return [[top.items, top.scores] for top in tops] + ratings


def assert_results_match(recommender, expected_results):
    for (items, scores), (expected_items, expected_scores) in zip(
        compute_results(recommender), expected_results, strict=True
    ):
        assert items == expected_items
        assert scores == pytest.approx(expected_scores, rel=1e-3, abs=1e-4)


def fit_with_checkpoint(model, directory, name, epochs):
    split = jaxrec.split(jaxrec.read(directory / "events.csv"), "last")
    checkpoint = directory / f"{name}-checkpoint"
    return fit(
        model, split.train, validation=split.validation, epochs=epochs, checkpoint=checkpoint, resume=True
    )


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module", params=range(1, serialization.FORMAT_VERSION + 1))
def directory(request, tmp_path_factory):
    """The extracted archives of one format."""
    directory = tmp_path_factory.mktemp("saved")
    for archive in ARCHIVE_DIRECTORY.glob(f"format-{request.param}[.-]*"):
        shutil.unpack_archive(archive, directory)
    return directory


@pytest.mark.parametrize("name", SAVED_MODELS)
def test_saved_model_gives_its_original_results(directory, name):
    assert_results_match(jaxrec.load(directory / name), read_json(directory / f"{name}.json"))


@pytest.mark.parametrize("name", CHECKPOINTED_MODELS)
def test_saved_checkpoint_resumes_to_the_original_result(directory, name):
    expected = read_json(directory / f"{name}-checkpoint.json")
    resumed = fit_with_checkpoint(jaxrec.MODELS[name](**expected["options"]), directory, name, epochs=3)
    assert resumed.record["resumed_at"] == expected["resumed_at"] > 0
    losses = [entry["loss"] for entry in resumed.record["curve"]]  # None if the model has no loss.
    np.testing.assert_allclose(np.array(losses, float), np.array(expected["losses"], float), rtol=1e-3)
    assert_results_match(resumed, expected["results"])


def write_models(directory):
    train_sets = {
        "sequences": jaxrec.split(
            jaxrec.Interactions.from_sequences(make_cyclic_histories(60)), "none"
        ).train,
        "context": jaxrec.split(make_context_data(40), "none").train,
        "ratings": jaxrec.split(make_rating_data(40), "none", predict="rating").train,
    }
    for key, (name, dataset, options) in SAVED_MODELS.items():
        recommender = fit(create_small_model(name, **options), train_sets[dataset], epochs=3)
        recommender.save(directory / key)
        (directory / f"{key}.json").write_text(json.dumps(compute_results(recommender)))


def write_checkpoint(directory, name, options):
    """Saves a checkpoint after two epochs, and the results of resuming it for a third."""
    model = jaxrec.MODELS[name](**options)
    with tempfile.TemporaryDirectory() as temporary:
        fit_with_checkpoint(model, directory, name, epochs=2)
        copy = shutil.copytree(directory, Path(temporary, "copy"))
        resumed = fit_with_checkpoint(model, copy, name, epochs=3)
    expected = {
        "options": options,
        "resumed_at": resumed.record["resumed_at"],
        "losses": [entry["loss"] for entry in resumed.record["curve"]],
        "results": compute_results(resumed),
    }
    (directory / f"{name}-checkpoint.json").write_text(json.dumps(expected))


def create_archive():
    archive = ARCHIVE_DIRECTORY / f"format-{serialization.FORMAT_VERSION}"
    assert not archive.with_suffix(".zip").exists()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        (directory / "events.csv").write_text(format_csv(make_cyclic_histories(60)))
        for name in CHECKPOINTED_MODELS:
            write_checkpoint(directory, name, {} if name == "item-knn" else {"dim": 4})
        write_models(directory)
        shutil.make_archive(archive, "zip", directory)


if __name__ == "__main__":
    create_archive()
