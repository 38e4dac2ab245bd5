"""Compares the spectral filter with a dense eigendecomposition, on the host and in the accelerators' layout."""

import jax
import numpy as np
import pytest
from helpers import fit, score_all_items
from scipy import sparse

import jaxrec
from jaxrec import Interactions, SpectralFilter
from jaxrec.models.neighbours import gram
from jaxrec.ops.eigenpairs import find_leading_eigenpairs

COUNTS = np.random.default_rng(0).poisson(np.linspace(0.2, 1, 25), (30, 25))
BINARY = np.sign(COUNTS).astype(float)
DATA = Interactions.from_pairs(*np.nonzero(COUNTS), values=COUNTS[COUNTS > 0])
MODEL = SpectralFilter(
    rank=5, gain=2, eigenvalue_exponent=0.4, shrinkage=3, history_exponent=0.2, popularity_exponent=0.6
)


def compute_dense_filter():
    """Returns the [I, I] weights of `MODEL` on `DATA`."""
    user_degrees, item_degrees = BINARY.sum(axis=1) + 3, BINARY.sum(axis=0) + 3
    normalized = BINARY / np.sqrt(np.outer(user_degrees, item_degrees))
    values, vectors = np.linalg.eigh(normalized.T @ normalized)
    values[-5:] = 2 * values[-5] * (values[-5:] / values[-5]) ** 0.4
    return (vectors * values) @ vectors.T * np.outer(item_degrees**-0.2, item_degrees**0.6)


@pytest.fixture(params=[True, False], ids=["host", "device"])
def recommender(request, monkeypatch):
    monkeypatch.setattr(gram, "uses_host", lambda devices: request.param)
    monkeypatch.setattr(SpectralFilter, "supports_numpy", request.param)
    monkeypatch.setattr(gram, "MAX_BLOCK_ELEMENTS", 7 * 30)  # The last block is partial.
    return fit(MODEL, DATA, devices=jax.devices("cpu"))


def test_scores_of_new_history_match_dense_filter(recommender):
    expected = compute_dense_filter()[[0, 24]].sum(axis=0)
    np.testing.assert_allclose(score_all_items(recommender, [24, 0, 24]), expected, atol=1e-5)


def test_batched_scores_match_dense_filter(recommender):
    users = [3, 3, *range(30)]
    expected = (BINARY @ compute_dense_filter())[users]
    for top, row in zip(recommender.recommend_many(users=users, k=25, seen="keep"), expected, strict=True):
        np.testing.assert_allclose(top.scores, row[top.items], atol=1e-5)


def test_similar_items_are_a_row_of_dense_filter(recommender):
    expected = [item for item in np.argsort(-compute_dense_filter()[7]) if item != 7]
    assert recommender.similar(7, k=5).items == expected[:5]


def test_blend_uses_scores_of_dense_filter(recommender):
    other, row = fit(jaxrec.ItemKNN(), DATA, devices=jax.devices("cpu")), compute_dense_filter()[7]
    scores = score_all_items(jaxrec.blend([recommender, other], weights=[1, 1e-7]), [7])
    np.testing.assert_allclose(scores, (row - row.mean()) / row.std(), atol=1e-3)


def test_subspace_iteration_finds_leading_eigenpairs():
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(300, 300))).Q
    values = 1 / np.arange(1, 301)
    matrix = ((vectors * values) @ vectors.T).astype(np.float32)
    found_values, found_vectors = find_leading_eigenpairs(lambda x: matrix @ np.asarray(x), 300, 10)
    np.testing.assert_allclose(found_values, values[:10], rtol=1e-3)
    np.testing.assert_allclose(np.abs(vectors[:, :10].T @ found_vectors), np.eye(10), atol=1e-2)


def test_small_components_do_not_take_leading_eigenvectors():
    matrix = sparse.block_diag([sparse.csr_array(BINARY), sparse.eye_array(200)])
    recommender = fit(SpectralFilter(rank=1), Interactions.from_pairs(*matrix.nonzero()))
    assert np.abs(recommender.params["eigenvectors"][25:]).max() < 1e-3
    assert max(recommender.recommend([0], k=24).items) < 25
    assert np.isfinite(recommender.recommend([100]).scores).all()


def test_rank_above_that_of_the_matrix_keeps_only_nonzero_eigenvalues():
    data = Interactions.from_sequences([["a", "b"]] * 3 + [["c", "d"]] * 3)
    recommender = fit(SpectralFilter(rank=100), data)
    assert recommender.params["eigenvectors"].shape == (4, 2)
    assert recommender.recommend(["a"], k=1).items == ["b"]
