"""Every model that reads item features also reads dense vectors, for new items too."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_trees_close,
    create_small_model,
    fit,
    randomize_params,
    sample_normal,
    score_all_items,
)

import jaxrec
from jaxrec.data.embeddings.whitening import apply_maps, fit_whitening
from jaxrec.data.features import Features
from jaxrec.models.factorization.content_prior import ContentPrior
from jaxrec.models.sequential.side_tables import TableConverter
from jaxrec.ops.feature_pooling import FeaturePooling

GROUP_COUNT, WARM_COUNT = 4, 40
# Item i is in the group i % 4. Items 40 to 43 have no events, and 44 to 47 are added after training.
VECTORS = 1e4 * (
    5 + sample_normal(GROUP_COUNT, 24)[np.arange(48) % GROUP_COUNT] + 0.2 * sample_normal(48, 24, seed=1)
)


def read_groups(vectors=VECTORS[:44], **arguments):
    """Returns data in which each user chooses from one group."""
    users = np.arange(160).repeat(5)
    items = GROUP_COUNT * np.random.default_rng(0).integers(0, 10, len(users)) + users % GROUP_COUNT
    events = pd.DataFrame({"user": users, "item": items}).drop_duplicates()
    return jaxrec.read(events, order="file", item_embeddings=dict(enumerate(vectors)), **arguments)


@pytest.mark.parametrize("name", ["nextitnet", "boostfm", "icd", "fm"])
def test_items_without_events_are_recommended_to_their_group(name, tmp_path):
    fit(create_small_model(name), read_groups(), epochs=10).save(tmp_path / "model")
    new_vectors = {item: VECTORS[item] for item in range(44, 48)} | {"copy": VECTORS[40]}
    recommender = jaxrec.load(tmp_path / "model").with_features(item_embeddings=new_vectors)
    for group in range(GROUP_COUNT):
        for first in (40, 44):
            top = recommender.recommend(user=group, allow=range(first, first + GROUP_COUNT), k=1)
            assert int(top.items[0]) == first + group
    scores = score_all_items(recommender, user=0)[recommender.items.find([40, "copy"])]
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-3)
    with pytest.raises(jaxrec.InputError, match="have 2 dimensions; the model's have 24"):
        recommender.with_features(items={50: [0.5, 1]})


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-20, 0), (1e20, 0), (1, 1e3)])
def test_whitening_removes_scale_and_offset(scale, offset):
    def whiten(vectors):
        features = Features.from_vectors(["x"], "vector", np.vstack([vectors, 0 * vectors[:1]]))
        return apply_maps(features, fit_whitening(features, np.ones(len(features), bool)))[0]

    vectors = sample_normal(300, 200) * np.geomspace(1, 0.01, 200, dtype=np.float32)
    components, expected = whiten(np.float32(scale * vectors + offset)), whiten(vectors)
    assert components.shape == (301, 192) and not components[-1].any()
    np.testing.assert_allclose(components @ components.T, expected @ expected.T, atol=2e-3)
    np.testing.assert_allclose(components.mean(axis=0), 0, atol=1e-3)
    assert components[:-1].var(axis=0).sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("item_features", [None, {item: [f"tag{item % 3}"] for item in range(44)}])
def test_restore_inverts_export(item_features):
    converter = TableConverter.from_interactions(read_groups(item_features=item_features), True, False)
    shapes = {
        "embedding": np.empty((WARM_COUNT, 3)),
        "embedding_features": np.empty((len(converter.feature_scales), 3)),
    }
    params = randomize_params(shapes)
    assert_trees_close(converter.restore(converter.export(params)), params, 1e-4)


def test_warm_start_keeps_the_vectors_and_features_that_it_is_not_given():
    known = read_groups(item_features={item: [f"tag{item % 3}"] for item in range(44)})
    start = fit(create_small_model("icd"), known, epochs=1)
    events = pd.DataFrame({"user": [0, 1], "item": [44, 45]})
    later = jaxrec.read(events, order="file", item_embeddings={44: VECTORS[44], 45: VECTORS[45]})
    train = jaxrec.split(later, "none", known=start.contents.histories).train
    features = train.item_features.lookup_features(train.items)
    np.testing.assert_array_equal(features.vectors["vector"], VECTORS[:46])
    assert features.counts.sum() == 44
    assert len(fit(start.model, train, start=start, epochs=1).items) == 46


@pytest.mark.parametrize("indices", [[3, -1, 43], list(range(-1, 44))])
def test_selected_rows_match_the_pooled_table(indices):
    dense, rare = sample_normal(44, 2), (np.array([3, 3, 7]), np.array([0, 1, 1]), sample_normal(3))
    pooling, table = FeaturePooling(np.array([2, 3]), dense, *rare), jnp.asarray(sample_normal(4, 5, seed=1))
    expected = np.vstack([pooling(table), np.zeros(5)])[indices]
    assert_trees_close(pooling.pool_selected_rows(table, jnp.array(indices)), expected)


def test_content_prior_rotates_a_rare_item_and_keeps_norms_and_biases():
    train = read_groups()
    prior = ContentPrior.from_interactions(jaxrec.PRFM(dim=GROUP_COUNT).resolve(train, "remove"), train)
    factors = np.hstack([np.eye(GROUP_COUNT)[np.arange(44) % GROUP_COUNT], sample_normal(44, 1)])
    factors[0, :GROUP_COUNT] = [0, 1, 0, 0]
    result = prior.add_predictions(factors, prior.fit_regression(factors)[1])[:WARM_COUNT]
    assert result[0, 0] > 0.05
    np.testing.assert_allclose(np.linalg.norm(result[:, :-1], axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(result[:, -1], factors[:WARM_COUNT, -1])
