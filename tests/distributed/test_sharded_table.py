"""Tables whose rows are sharded over devices give the same results as replicated tables."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest
from helpers import (
    assert_trees_close,
    create_small_model,
    fit,
    interrupt_after_dispatches,
    make_context_data,
    make_cyclic_histories,
)

import jaxrec
from jaxrec import Devices, InputError, Interactions
from jaxrec.training import gradient

KEY = jax.random.key(0)
CPUS = jax.devices("cpu")
ONE_DEVICE, SHARDED = Devices(CPUS[:1]), Devices(CPUS, shard_tables=True)


@pytest.fixture(scope="module")
def train():
    """61 items and 151 users, which do not divide evenly over four devices."""
    return Interactions.from_sequences(make_cyclic_histories(user_count=150) | {"odd": ["60", "1", "2"]})


def replace_optimizer_with_sgd(learner):
    """Returns `learner` with plain SGD, since Adam would hide a wrongly scaled gradient."""
    objective_class = type(
        "SGDObjective", (type(learner.objective),), {"optimizer": lambda self: optax.sgd(0.5)}
    )
    fields = {
        field.name: getattr(learner.objective, field.name) for field in dataclasses.fields(learner.objective)
    }
    return dataclasses.replace(learner, objective=objective_class(**fields))


@pytest.mark.parametrize(
    ("name", "options", "tables"),
    [
        ("nextitnet", {"blocks": 1, "batch_size": 7, "label_smoothing": 0.2, "look_ahead": 0.5}, "embedding"),
        (
            "nextitnet",
            {"blocks": 1, "tied": False, "item_bias": True, "hide_seen": True, "label_smoothing": 0.2},
            "embedding table item_bias",
        ),
        ("sasrec", {"repeat_head": True, "item_bias": True, "look_ahead": 0.5}, "embedding item_bias"),
        ("sasrec", {"negatives": 16, "use_user": True, "repeat_head": True}, "embedding users"),
        ("gru4rec", {"batch_size": 6}, "table item_bias"),
        ("caser", {"loss": "softmax"}, "embedding users table item_bias"),
        ("lambdafm", {}, "users items"),
        ("bpr", {"sampler": "adaptive"}, "users"),
    ],
)
def test_sharded_training_matches_one_device(train, name, options, tables):
    results = []
    for devices in (ONE_DEVICE, SHARDED):
        learner = replace_optimizer_with_sgd(create_small_model(name, **options).learner(train, devices))
        state = start = learner.init(KEY)
        for batch, _ in zip(learner.batches(KEY), range(3), strict=False):
            state, stats = learner.step(state, batch, KEY)
        results.append((devices.whole(state), stats))
    assert sorted(learner.describe()["sharded"]) == sorted(tables.split())
    for table in tables.split():
        shards = state.params[table].rows.addressable_shards
        assert [shard.data.shape[:2] for shard in shards] == [(1, -(-len(state.params[table]) // 4))] * 4
        assert np.abs(np.asarray(state.params[table]) - np.asarray(start.params[table])).max() > 1e-5
    assert_trees_close(*results, 2e-4)


def test_gradient_norm_includes_all_shards(train):
    model = create_small_model("grurec", optimizer="adamw", clip_norm=1e-3)
    moments = []
    for devices in (ONE_DEVICE, SHARDED):
        learner = model.learner(train, devices)
        state, _ = learner.step(learner.init(KEY), next(learner.batches(KEY)), KEY)
        moments.append(optax.tree.get(devices.whole(state).optimizer[0], "mu"))
    # After one step, Adam's first moment is a tenth of the clipped gradient.
    assert [float(optax.tree.norm(x)) for x in moments] == pytest.approx([1e-4, 1e-4], rel=1e-3)


@pytest.mark.parametrize("name", ["nextitnet", "fossil", "ials", "bpr"])
def test_sharded_ranking_matches_one_device(train, name, tmp_path):
    split = jaxrec.split(train, "fraction", predict="set")
    model = create_small_model(name, **{"repeat_head": True} if name == "nextitnet" else {})
    fit(model, split.train, epochs=1, devices=ONE_DEVICE).save(tmp_path / "model")
    replicated, sharded = (
        jaxrec.load(tmp_path / "model", devices=devices) for devices in (ONE_DEVICE, SHARDED)
    )
    requests = [
        lambda recommender: recommender.recommend(["1", "2"], k=70),
        lambda recommender: recommender.recommend(user="u3", k=5, deny=["4", "59"], popularity_penalty=1),
        lambda recommender: recommender.recommend(["7"], allow=["0", "7", "60", "31"]),
        lambda recommender: recommender.similar("3"),
    ]
    if replicated.model.uses_order:
        requests.append(lambda recommender: recommender.generate(["1", "2"], length=3))
    for request in requests:
        expected, actual = request(replicated), request(sharded)
        assert actual.items == expected.items
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    assert dict(jaxrec.evaluate(sharded, split.test, "auc,ndcg@5")) == pytest.approx(
        dict(jaxrec.evaluate(replicated, split.test, "auc,ndcg@5"))
    )
    assert sharded.router._stages[0][1].is_sharded


def test_no_device_holds_an_unsharded_table():
    item_count = 400_000
    train = Interactions.from_sequences(np.arange(item_count).reshape(-1, 8))
    learner = create_small_model("nextitnet", blocks=1, negatives=8).learner(train, SHARDED)
    initial = gradient.build_state_initializer(learner._static_objective, True, 8, SHARDED, ("embedding",))
    state, table_bytes = learner.init(KEY), item_count * 16 * 4
    shardings = jax.tree.map(lambda x: x.sharding, state)
    for lowered in (
        jax.jit(initial, out_shardings=shardings).lower(KEY, {}, learner._hyperparameters),
        learner.lower(state, KEY),
    ):
        assert f"[{item_count},16]" not in lowered.compile().as_text()
    assert (
        sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state)) < 0.8 * table_bytes
    )  # Three tables, each sharded four ways.


def test_tables_are_sharded_when_they_exceed_device_memory(train):
    def get_sharded_tables(memory_bytes, data=train):
        devices = type("LimitedMemoryDevices", (Devices,), {"memory_bytes": memory_bytes})(CPUS)
        return create_small_model("nextitnet").learner(data, devices).describe()["sharded"]

    required_bytes = 61 * 16 * 4 * gradient.TABLE_COPY_COUNT
    assert (get_sharded_tables(2 * required_bytes), get_sharded_tables(2 * required_bytes - 1)) == (
        [],
        ["embedding"],
    )
    assert (
        get_sharded_tables(1, dataclasses.replace(make_context_data(), order="file")) == []
    )  # Its items have features.


@pytest.mark.parametrize(
    ("save_devices", "resume_devices"),
    [(SHARDED, ONE_DEVICE), (ONE_DEVICE, SHARDED), (SHARDED, Devices(CPUS[:3], True))],
)
def test_mid_epoch_checkpoint_restores_on_other_devices(
    train, save_devices, resume_devices, tmp_path, monkeypatch
):
    model = create_small_model("nextitnet", blocks=1, learning_rate=0.002)
    arguments = {"epochs": 2, "checkpoint": tmp_path / "state"}
    expected = fit(model, train, epochs=2, devices=ONE_DEVICE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gradient, "MAX_BLOCK_STEPS", 1)
        interrupt_after_dispatches(patch, 1)
        fit(model, train, devices=save_devices, **arguments)
    assert json.loads((tmp_path / "state/checkpoint.json").read_text())["run"]["place"][0] == 4
    resumed = fit(model, train, devices=resume_devices, resume=True, **arguments)
    assert_trees_close(resumed.params, expected.params, 1e-3)


def test_devices_must_belong_to_this_host():
    with pytest.raises(InputError, match="devices of this host"):
        Devices([])
