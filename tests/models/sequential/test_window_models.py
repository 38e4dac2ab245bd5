"""Caser, FMC, FPMC and Fossil, and the two baselines for sessions."""

import json

import jax
import numpy as np
import pytest
from helpers import (
    assert_trees_close,
    create_random_recommender,
    create_small_model,
    fit,
    make_cyclic_histories,
    randomize_params,
    sample_normal,
    score_all_items,
)

import jaxrec
from jaxrec import InputError, Interactions, LastItemKNN, SessionPopularity
from jaxrec.layers.caser import HorizontalConv
from jaxrec.ops import sparse_top_k

KEY = jax.random.key(0)
ONE_DEVICE = jax.devices("cpu")[:1]
TRAIN = Interactions.from_sequences(make_cyclic_histories())
USER = int(TRAIN.users.find(["u7"])[0])
HISTORY = [3, 40, 3, 17, 5]


def compute_max_responses(x, params, filter_count):
    """Returns each horizontal filter's maximum response to the [L, D] window `x`, ordered by height."""
    min_heights = sorted(int(name[7:]) for name in params if name.startswith("kernel_"))
    return [
        max((x[s : s + h] * params[f"kernel_{min_height}"][:h, :, f]).sum() for s in range(len(x) - h + 1))
        + bias
        for min_height in min_heights
        for f, bias in enumerate(params[f"bias_{min_height}"])
        for h in [min_height + f // filter_count]
    ]


def test_grouped_heights_give_each_filters_maximum_response():
    layer, x = HorizontalConv(2), sample_normal(1, 19, 3)
    params = randomize_params(jax.eval_shape(layer.init, KEY, x))
    expected = compute_max_responses(x[0], params["params"], 2)
    assert len(expected) == 19 * 2
    np.testing.assert_allclose(jax.jit(layer.apply)(params, x)[0], expected, atol=1e-5)


def test_caser_matches_the_papers_formulas():
    recommender = create_random_recommender(
        create_small_model("caser", length=6, filter_activation="tanh"), TRAIN
    )
    params = recommender.params
    x = np.vstack([np.zeros(16), params["embedding"][HISTORY]])
    vertical = np.einsum("fl,ld->fd", params["vertical"]["kernel"], x) + params["vertical"]["bias"]
    horizontal = np.tanh(compute_max_responses(x, params["horizontal"], 16))
    z = np.maximum(np.append(vertical, horizontal) @ params["kernel"] + params["bias"], 0)
    expected = params["table"] @ np.append(z, params["users"][USER]) + params["item_bias"]
    np.testing.assert_allclose(score_all_items(recommender, HISTORY, user="u7"), expected, atol=1e-4)


def test_caser_ignores_the_user_without_use_user_and_the_history_without_filters():
    filters_only = create_random_recommender(create_small_model("caser", use_user=False), TRAIN)
    assert (
        list(score_all_items(filters_only, HISTORY, user="u1"))
        == list(score_all_items(filters_only, HISTORY, user="u2"))
        != list(score_all_items(filters_only, [1]))
    )
    user_only = create_random_recommender(
        create_small_model("caser", horizontal_filters=0, vertical_filters=0), TRAIN
    )
    assert (
        list(score_all_items(user_only, HISTORY, user="u1"))
        == list(score_all_items(user_only, [1], user="u1"))
        != list(score_all_items(user_only, user="u2"))
    )
    assert user_only.recommend(HISTORY).source == "popularity"
    with pytest.raises(InputError, match="Caser has no input"):
        create_small_model("caser", use_user=False, horizontal_filters=0, vertical_filters=0)


@pytest.mark.parametrize(("name", "value"), [("activation", "tanh"), ("dropout", 0.25)])
def test_caser_without_filters_rejects_their_options_but_loads_them(name, value, tmp_path):
    for filters in ({"horizontal_filters": 0}, {"vertical_filters": 0}):
        assert getattr(jaxrec.Caser(**filters, **{name: value}), name) == value
    no_filters = {"horizontal_filters": 0, "vertical_filters": 0}
    with pytest.raises(
        InputError, match=f"'{name}' applies only when horizontal_filters is not 0 or vertical"
    ):
        jaxrec.Caser(**no_filters, **{name: value})

    saved = create_random_recommender(create_small_model("caser", **no_filters), TRAIN)
    expected = score_all_items(saved, HISTORY, user="u1")
    vars(saved.model)[name] = value  # Earlier versions accepted it.
    saved.save(tmp_path / "model")
    assert f'"{name}": {json.dumps(value)}' in (tmp_path / "model/model.json").read_text()
    loaded = jaxrec.load(tmp_path / "model")
    assert getattr(loaded.model, name) == getattr(jaxrec.Caser, name)
    np.testing.assert_array_equal(score_all_items(loaded, HISTORY, user="u1"), expected)


def test_fpmc_is_matrix_factorisation_plus_fmc():
    fpmc = create_random_recommender(create_small_model("fpmc"), TRAIN)
    params = fpmc.params
    user_half, item_half = np.split(params["table"], 2, axis=1)
    personal, chain = user_half @ params["users"][USER], item_half @ params["embedding"][5]
    fmc = jaxrec.Recommender(
        create_small_model("fmc"), {"embedding": params["embedding"], "table": item_half}, TRAIN
    )
    assert_trees_close(
        [
            score_all_items(fpmc, HISTORY, user="u7"),
            score_all_items(fpmc, HISTORY),
            score_all_items(fmc, HISTORY),
            score_all_items(fpmc, [], user="u7"),
        ],
        [personal + chain, chain, chain, personal],
    )


def compute_fossil_score(params, user, recent, others, item):
    lags = (params["lags"] + params["user_lags"][user])[-len(recent) :]
    similar = params["embedding"][sorted(others)].sum(axis=0) / max(len(others), 1) ** 0.6
    return params["item_bias"][item] + (similar + lags @ params["embedding"][recent]) @ params["table"][item]


def test_fossil_matches_its_formula_and_ignores_order_without_lags():
    recommender = create_random_recommender(create_small_model("fossil"), TRAIN)
    params = recommender.params
    expected = [compute_fossil_score(params, USER, HISTORY[-2:], set(HISTORY), item) for item in range(60)]
    np.testing.assert_allclose(score_all_items(recommender, HISTORY, user="u7"), expected, atol=1e-5)
    fism = recommender.with_contents(params=params | {"lags": 0 * params["lags"]})
    np.testing.assert_allclose(
        score_all_items(fism, HISTORY), score_all_items(fism, HISTORY[::-1]), atol=1e-6
    )


def softplus(x):
    return np.logaddexp(0, x)


@pytest.mark.parametrize("case", ["fossil", "fpmc", "caser", "caser softmax"])
def test_loss_matches_explicitly_computed_scores(case):
    """Fossil's loss excludes the target from the user's set, even if the user's windows span batches."""
    name, *loss = case.split()
    train = Interactions.from_sequences(
        make_cyclic_histories(user_count=6) | {"repeats": ["1", "2", "1", "1"], "same": ["4", "4"]}
    )
    options = (
        {"dropout": 0, "use_user": True, "loss": "softmax" if loss else "logistic"} if name == "caser" else {}
    )
    recommender = create_random_recommender(create_small_model(name, batch_size=10, **options), train)
    learner = recommender.model.learner(train, ONE_DEVICE)
    state, ids = learner.init(KEY)._replace(params=recommender.params), train.items.ids
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(KEY, 0), np.arange(10))
    add_samples, seeds = jax.jit(learner.objective.add_samples), jax.random.key_data(keys)[:, 0]
    for batch in learner.batches(KEY):
        windows = add_samples(batch, learner.constants, KEY, seeds)
        fields, losses = (windows.items, windows.users, windows.targets, windows.negatives), []
        for items, user, targets, negatives in zip(*map(np.asarray, fields), strict=True):
            if user < 0:
                continue
            recent = items[items >= 0]
            targets = targets[targets >= 0]
            user_items = set(train.histories.get_row(user))
            logits = score_all_items(recommender, ids[recent], user=train.users.ids[user])
            if name == "fossil":
                logits = np.array(
                    [
                        compute_fossil_score(state.params, user, recent, user_items - {j}, j)
                        for j in range(len(logits))
                    ]
                )
            assert not set(negatives) & (set(targets) if name == "fpmc" else user_items)
            if loss:
                losses.append(-jax.nn.log_softmax(logits)[targets].mean())
            elif name == "caser":
                losses.append(softplus(-logits[targets]).mean() + softplus(logits[negatives]).mean())
            else:
                losses.append(softplus(logits[negatives] - logits[targets]).mean())
        assert learner.step(state, batch, KEY)[1].loss == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize("name", ["caser", "fossil", "fmc"])
def test_training_handles_a_user_who_has_every_item(name):
    recommender = fit(
        create_small_model(name), Interactions.from_sequences([["a", "a"]]), epochs=2, devices=ONE_DEVICE
    )
    assert np.isfinite(score_all_items(recommender, ["a"])).all()


def test_session_popularity_counts_the_history_and_breaks_ties_by_popularity():
    train = Interactions.from_sequences([["a"] * 100_001, ["b"] * 100_002, ["c", "d", "d", "e", "e", "e"]])
    top = fit(SessionPopularity(), train).recommend(["d", "c", "e", "c"], seen="keep")
    assert top.items == ["c", "e", "d", "b", "a"]
    assert len(set(top.scores)) == 5


@pytest.mark.parametrize(("shrinkage", "alpha", "repeats"), [(0, 0.5, False), (20, 0.3, True)])
def test_last_item_knn_matches_its_formula(shrinkage, alpha, repeats, monkeypatch):
    monkeypatch.setattr(sparse_top_k, "BLOCK_ENTRIES", 50)
    rng = np.random.default_rng(0)
    sessions = [rng.choice(20, rng.integers(1, 6), replace=repeats) for _ in range(60)]
    counts = np.array([np.bincount(session, minlength=20) for session in sessions])
    support = counts.sum(axis=0) + shrinkage
    expected = counts.T @ (counts > 0) / np.outer(support**alpha, support ** (1 - alpha))
    if not repeats:
        unit = counts / np.linalg.norm(counts, axis=0)
        np.testing.assert_allclose(expected, unit.T @ unit)
    np.fill_diagonal(expected, 0)

    recommender = fit(
        LastItemKNN(neighbours=5, shrinkage=shrinkage, alpha=alpha), Interactions.from_sequences(sessions)
    )
    for item in range(20):
        top = recommender.recommend([0, item], k=20, seen="keep")
        np.testing.assert_allclose(top.scores[:5], np.sort(expected[item])[:-6:-1], rtol=1e-5)
        np.testing.assert_allclose(top.scores[:5], expected[item, top.items[:5]], rtol=1e-5)
        assert list(support[top.items[5:]]) == sorted(support[top.items[5:]], reverse=True)
