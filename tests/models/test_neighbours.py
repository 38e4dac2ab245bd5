"""Compares the neighbourhood models and EASE with dense reference implementations."""

import numpy as np
import pytest
from helpers import fit, make_rating_data, score_all_items
from scipy import sparse

import jaxrec
from jaxrec import EASE, InputError, Interactions, ItemKNN, UserKNN
from jaxrec.data.ragged import Ragged
from jaxrec.ops import sparse_top_k

COUNTS = np.random.default_rng(0).poisson(np.linspace(0.2, 1, 25), (30, 25))
BINARY = np.sign(COUNTS).astype(float)
DATA = Interactions.from_pairs(*np.nonzero(COUNTS), values=COUNTS[COUNTS > 0])


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(sparse_top_k, "BLOCK_ENTRIES", 50)


def compute_cosines(vectors, shrinkage):
    lengths = np.linalg.norm(vectors, axis=1)
    return vectors @ vectors.T / (np.outer(lengths, lengths) + shrinkage)


def apply_bm25(vectors, k1=1.2, b=0.75):
    lengths = vectors.sum(axis=1, keepdims=True)
    idf = np.log(1 + len(vectors) / (vectors > 0).sum(axis=0))
    return idf * vectors * (k1 + 1) / (vectors + k1 * (1 - b + b * lengths / lengths.mean()))


def keep_top_k(similarities, k):
    """Keeps each row's k largest positive off-diagonal entries. Ties go to the lower index."""
    similarities = np.maximum(similarities - np.diag(np.diag(similarities)), 0)
    return similarities * (np.argsort(np.argsort(-similarities.round(6), kind="stable")) < k)


def score_all_users(recommender):
    return np.array([score_all_items(recommender, user=user) for user in recommender.users.ids])


@pytest.mark.parametrize("seed", range(5))
def test_sparse_top_k_matches_sorting(seed):
    rng = np.random.default_rng(seed)
    is_entry, is_excluded = rng.random((2, 12, 30)) < rng.random((2, 12, 1))
    values = rng.integers(-3, 4, (12, 30)).astype(np.float32)
    matrix = sparse.csr_array((values[is_entry], np.nonzero(is_entry)), values.shape)
    top_values, columns = sparse_top_k.find_top_entries(
        matrix, 7, Ragged.from_rows(map(np.flatnonzero, is_excluded))
    )
    allowed = np.where(is_entry & ~is_excluded, values, -np.inf)
    order = np.argsort(-allowed, kind="stable")[:, :7]
    np.testing.assert_array_equal(top_values, np.take_along_axis(allowed, order, axis=1))
    np.testing.assert_array_equal(columns[top_values > -np.inf], order[top_values > -np.inf])


@pytest.mark.parametrize(("k", "shrinkage"), [(25, 0), (4, 0), (4, 5)])
def test_cosine_scores(k, shrinkage):
    options = {"neighbours": k, "shrinkage": shrinkage}
    by_item = keep_top_k(compute_cosines(BINARY.T, shrinkage), k)
    by_user = keep_top_k(compute_cosines(BINARY, shrinkage), k)
    recommender = fit(ItemKNN(**options), DATA)
    np.testing.assert_allclose(score_all_users(recommender), BINARY @ by_item.T, atol=1e-5)
    np.testing.assert_allclose(recommender.similar(3, k=4).scores, np.sort(by_item[3])[:-5:-1], atol=1e-5)
    np.testing.assert_allclose(score_all_users(fit(UserKNN(**options), DATA)), by_user @ BINARY, atol=1e-5)


def test_bm25_scores():
    by_item = keep_top_k(apply_bm25(COUNTS.T) @ apply_bm25(COUNTS.T).T, 5)
    by_user = keep_top_k(BINARY @ apply_bm25(COUNTS).T, 5)
    for model, expected in ((ItemKNN, BINARY @ by_item.T), (UserKNN, by_user @ BINARY)):
        np.testing.assert_allclose(
            score_all_users(fit(model(neighbours=5, similarity="bm25"), DATA)), expected, atol=1e-3
        )
    with pytest.raises(InputError, match="'shrinkage' applies only when similarity is 'cosine'"):
        fit(ItemKNN(similarity="bm25", shrinkage=3), DATA)
    with pytest.raises(InputError, match="does not support rating prediction"):
        fit(ItemKNN(similarity="bm25", feedback="ratings"), DATA)


@pytest.mark.parametrize("options", [{"k1": 2}, {"b": 0.5}, {"damping": 1}])
def test_inapplicable_option_raises(options):
    with pytest.raises(InputError, match="applies only when"):
        fit(ItemKNN(**options), DATA)


@pytest.mark.parametrize("model", [ItemKNN, UserKNN])
def test_rating_is_baseline_plus_weighted_mean_residual(model):
    noise = np.random.default_rng(0).normal(size=len(data := make_rating_data(30)))
    data = Interactions.from_pairs(data.histories.compute_row_ids(), data.events, values=data.values + noise)
    expected = score_all_users(fit(jaxrec.Popularity(feedback="ratings"), data))
    pairs, (residuals, mask) = (data.histories.compute_row_ids(), data.events), np.zeros((2, 30, 40))
    residuals[pairs], mask[pairs] = data.values - expected[pairs], 1
    orient = np.transpose if model is ItemKNN else np.asarray
    weights = keep_top_k(compute_cosines(orient(residuals) / data.values.std(), 2), 6)
    expected += orient(weights @ orient(residuals) / (weights @ orient(mask) + 0.5))
    recommender = fit(model(feedback="ratings", neighbours=6, shrinkage=2, damping=0.5), data)
    np.testing.assert_allclose(score_all_users(recommender), expected, atol=1e-4)


def test_items_after_neighbours_are_ranked_by_popularity():
    recommender = fit(ItemKNN(), Interactions.from_sequences(["ab", "c", "cd", "ce", "e"]))
    assert recommender.recommend(["a"]).items == list("bced")
    assert recommender.recommend(["a"], deny=["b", "e"]).items == list("cd")


@pytest.mark.parametrize(
    ("count_l2", "user_exponent", "item_exponent", "uses_host"),
    [(0, 0, 0, True), (0.7, 0.5, 0.2, True), (0.7, 0.5, 0.2, False)],
)
def test_ease_matches_per_item_ridge_regression(
    monkeypatch, count_l2, user_exponent, item_exponent, uses_host
):
    monkeypatch.setattr("jaxrec.models.neighbours.ease.ROW_CHUNK_SIZE", 7)
    monkeypatch.setattr("jaxrec.models.neighbours.ease.uses_host", lambda devices: uses_host)
    model = EASE(l2=3, count_l2=count_l2, user_exponent=user_exponent, item_exponent=item_exponent)
    recommender, expected = fit(model, DATA), np.zeros((25, 25))
    user_counts, item_counts = BINARY.sum(axis=1), BINARY.sum(axis=0)
    user_weights = user_counts**-user_exponent / np.average(user_counts**-user_exponent, weights=user_counts)
    for item in range(25):
        others = np.delete(BINARY, item, axis=1)
        penalty = np.diag(3 + count_l2 * np.delete(item_counts, item))
        weighted = others.T * user_weights
        weights = np.linalg.solve(weighted @ others + penalty, weighted @ BINARY[:, item])
        expected[:, item] = np.insert(weights, item, 0) * (item_counts / item_counts[item]) ** item_exponent
    assert (expected < 0).any()
    np.testing.assert_allclose(recommender.params["weights"], expected, atol=1e-5)
    np.testing.assert_allclose(score_all_users(recommender), BINARY @ expected, atol=1e-4)


def test_saved_ease_without_normalisation_options_is_that_of_the_paper():
    expected = EASE(l2=3, count_l2=0, user_exponent=0, item_exponent=0)
    assert EASE.from_stored_options({"l2": 3}) == expected


@pytest.mark.parametrize("uses_host", [True, False])
def test_ease_rejects_singular_gram_matrix(monkeypatch, uses_host):
    monkeypatch.setattr("jaxrec.models.neighbours.ease.uses_host", lambda devices: uses_host)
    with pytest.raises(InputError, match="not positive definite with l2=1e-20"):
        fit(EASE(l2=1e-20, count_l2=0), Interactions.from_sequences([["a", "b"]]))


def test_ease_rejects_catalogue_that_exceeds_memory():
    with pytest.raises(
        InputError, match=r"needs 11,175\.9 GiB of memory for 1,000,000 items.*spectral-filter"
    ):
        EASE().learner(Interactions.from_pairs(np.arange(10**6) // 10, np.arange(10**6)))
