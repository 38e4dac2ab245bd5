"""Small data sets, small models and assertions that several test files use."""

import dataclasses
import itertools
import signal
from pathlib import Path

import jax
import numpy as np

import jaxrec
from jaxrec.data.relations import Coordinates, Friends
from jaxrec.engine.progress import ProgressBar

ITEM_COUNT, CYCLE_LENGTH = 60, 12
CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
# Each model takes the common options that it has, and then its entry of `_MODEL_OPTIONS`.
_COMMON_OPTIONS = {"dim": 16, "length": 16, "batch_size": 8, "learning_rate": 0.02}
_PAIRWISE_OPTIONS = {"batch_size": 256, "learning_rate": 0.1}
_MODEL_OPTIONS = {
    "gru4rec": {"negatives": 32, "learning_rate": 0.1},
    "caser": {"length": 3, "batch_size": 64},
    "fossil": {"length": 2, "batch_size": 64},
    "fmc": {"batch_size": 64},
    "fpmc": {"batch_size": 64},
    "wals": {"dim": 8},
    "sasrec": {"blocks": 1},
    **dict.fromkeys(("bpr", "prfm", "lambdafm", "gbpr", "social-bpr", "geobpr", "pitf"), _PAIRWISE_OPTIONS),
    "boostfm": _PAIRWISE_OPTIONS | {"dim": 8, "rounds": 4, "passes": 5},
    "climf": _PAIRWISE_OPTIONS | {"dim": 64},
    "tfmap": _PAIRWISE_OPTIONS | {"dim": 64, "l2": 0.003},
    "gated-scan": {"blocks": 1},
    "mf": {"dim": 8},
    "fm": _PAIRWISE_OPTIONS,
    "deepfm": _PAIRWISE_OPTIONS | {"hidden": (8, 4)},
    "autorec": {"batch_size": 16},
    "rbm": {"batch_size": 16},
    "ensemble": {"members": (jaxrec.ItemKNN(), jaxrec.FMC(dim=16, batch_size=64, learning_rate=0.02))},
}


def create_small_model(name, **options):
    """Returns the registered model `name` with options that make it train quickly."""
    model_class = jaxrec.MODELS[name]
    fields = {field.name for field in dataclasses.fields(model_class)}
    common = {option: value for option, value in _COMMON_OPTIONS.items() if option in fields}
    return model_class(**common | _MODEL_OPTIONS.get(name, {}) | options)


def randomize_params(params):
    """Returns random arrays shaped like `params`. Biases and gates start at zero, which would hide errors."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: 0.3 * rng.normal(size=x.shape).astype(np.float32), params)


def create_random_recommender(model, train):
    """Returns a recommender with random parameters."""
    learner = model.learner(train)
    params = jax.eval_shape(lambda key: learner.params(learner.init(key)), jax.random.key(0))
    return jaxrec.Recommender(model, randomize_params(params), train, seen="keep")


def score_all_items(recommender, history=None, **request):
    """Returns the [I] scores of all items, ordered by item index."""
    top = recommender.recommend(history, k=len(recommender.items), seen="keep", **request)
    return np.array(top.scores)[np.argsort(recommender.items.find(top.items))]


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make_segment_positions(*lengths):
    """Returns the [1, sum(lengths)] positions of events within their packed segments."""
    return np.concatenate([np.arange(length) for length in lengths])[None]


def make_cyclic_histories(user_count=150, seed=0):
    """Returns histories that each follow one of five cycles of items. The first cycles are the most popular."""
    rng = np.random.default_rng(seed)
    histories = {}
    for user in range(user_count):
        cycle, start = rng.choice(5, p=[0.4, 0.24, 0.12, 0.12, 0.12]), rng.integers(CYCLE_LENGTH)
        histories[f"u{user}"] = [
            str(cycle * CYCLE_LENGTH + (start + step) % CYCLE_LENGTH) for step in range(rng.integers(6, 11))
        ]
    return histories


def make_rating_data(user_count=120, seed=0):
    """Returns ratings of 4 where user and item have the same parity and else 2, plus user and item biases."""
    rng = np.random.default_rng(seed)
    user_ids, items = np.nonzero(rng.random((user_count, 40)) < 0.5)
    ratings = 3 + (-1) ** (user_ids + items) + (user_ids % 3 == 0) - (items % 5 == 0)
    return jaxrec.Interactions.from_pairs(user_ids, items, values=ratings)


def make_context_data(user_count=80):
    """Returns interactions in which the user's age and the context "when" determine the item's shelf of ten."""
    import pandas as pd  # Not installed in the environment of `make test-newest`.

    rng = np.random.default_rng(0)
    rows = [
        (user, 20 * (user % 2) + 10 * is_night + item, ("day", "night")[is_night])
        for user, is_night in itertools.product(range(user_count), (0, 1))
        for item in rng.choice(10, 5, replace=False)
    ]
    item_features = {item: {"shelf": item // 10} for item in range(40)} | {40: {"shelf": 0}, 41: {"shelf": 3}}
    user_features = {
        user: {"age": ("child", "adult")[user % 2], "height": 1.25 + user % 2 / 2}
        for user in range(user_count + 2)
    }
    return jaxrec.read(
        pd.DataFrame(rows, columns=["user", "item", "when"]),
        context="when",
        item_features=item_features,
        user_features=user_features,
    )


def get_shelves(top):
    """Returns the shelves of the recommended items of `make_context_data`. Items from 40 on have no events."""
    return {item // 10 if item < 40 else {40: 0, 41: 3, 42: 2}[item] for item in top.items}


def format_csv(histories):
    rows = [(user, item) for user, history in histories.items() for item in history]
    return "user,item,time\n" + "".join(
        f"{user},{item},{1_700_000_000 + index}\n" for index, (user, item) in enumerate(rows)
    )


def get_histories(data):
    return {
        user: data.items.ids[data.histories.get_row(index)].tolist()
        for index, user in enumerate(data.users.ids)
    }


def list_queries(holdout):
    """Returns (user, history, targets) for each query, in raw ids."""
    queries, targets = holdout.build_item_targets()
    users, items = holdout.interactions.users.ids, holdout.interactions.items.ids
    return [
        (
            users[user],
            items[queries.histories.get_row(query_index)].tolist(),
            items[targets.get_row(query_index)].tolist(),
        )
        for query_index, user in enumerate(queries.users)
    ]


def fit(model, train, **arguments):
    return jaxrec.fit(model, add_required_relations(model, train), **{"progress": False, **arguments})


def interrupt_after_dispatches(patch, count):
    """Raises SIGINT at call number `count` of `ProgressBar.advance`."""
    calls, advance = itertools.count(1), ProgressBar.advance

    def advance_and_interrupt(*arguments):
        if next(calls) == count:
            signal.raise_signal(signal.SIGINT)
        advance(*arguments)

    patch.setattr(ProgressBar, "advance", advance_and_interrupt)


def add_required_relations(model, train):
    """Adds one friendship and collinear item coordinates to `train`, if `model` needs either and it is missing."""
    if model.required_relation is None or getattr(train, model.required_relation):
        return train
    degrees = np.arange(len(train.items))[:, None] * [1e-3, 0]
    return dataclasses.replace(
        train,
        friends=Friends(train.users[:2], np.array([[0, 1]])),
        coordinates=Coordinates(train.items, degrees),
    )


def assert_follows_distribution(samples, probabilities):
    """Asserts by a chi-squared test that `samples` follow the unnormalised `probabilities`."""
    from scipy import stats  # Slow to import.

    counts = np.bincount(np.ravel(samples), minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    assert (
        stats.chisquare(
            counts[probabilities > 0], probabilities[probabilities > 0] / probabilities.sum() * counts.sum()
        ).pvalue
        > 1e-3
    )


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(actual), jax.device_get(expected))


def assert_trees_close(actual, expected, tolerance=1e-5):
    def assert_close(actual_leaf, expected_leaf):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance)

    jax.tree.map(assert_close, jax.device_get(actual), jax.device_get(expected))
