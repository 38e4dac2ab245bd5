"""The gradient learner: its steps, its devices, and its code for accelerators."""

import dataclasses
import queue
import threading

import jax
import numpy as np
import optax
import pytest
from helpers import assert_trees_close, assert_trees_equal, create_small_model, fit, make_cyclic_histories

import jaxrec
from jaxrec.data.batching import packed
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import Hardware
from jaxrec.models.sequential import stack_learner
from jaxrec.training.learner import has_finite_values
from jaxrec.training.prefetch import Prefetcher

KEY = jax.random.key(0)
CPUS = jax.devices("cpu")
# Its value is part of every `jit` cache key, so patched code is traced anew without clearing other tests' code.
PATCHED_TRACING = jax.make_user_context(False)


@pytest.fixture(scope="module")
def train():
    return jaxrec.Interactions.from_sequences(make_cyclic_histories(user_count=40))


def use_sgd(learner):
    """Replaces the optimiser with SGD, since Adam would hide a gradient of the wrong scale."""

    class SGDObjective(type(learner.objective)):
        def optimizer(self):
            return optax.sgd(0.5)

    return dataclasses.replace(learner, objective=SGDObjective(**vars(learner.objective)))


@pytest.mark.parametrize("batch_size", [8, 7, 2], ids=["even", "uneven", "fewer rows than devices"])
def test_four_devices_give_the_same_update_as_one(train, batch_size):
    model = create_small_model(
        "nextitnet", batch_size=batch_size, dropout=0.3, look_ahead=0.5, rezero=False, blocks=1
    )
    results = []
    for devices in (CPUS[:1], CPUS):
        learner = use_sgd(model.learner(train, devices))
        initial_state = learner.init(KEY)
        batch = next(learner.batches(KEY))
        state, stats = learner.step(initial_state, batch, KEY)
        assert np.abs(state.params["embedding"] - initial_state.params["embedding"]).max() > 0.01
        results.append((state, stats))
    assert_trees_close(*results)


def test_epoch_equals_its_steps_and_does_not_donate_the_state(train):
    learner = create_small_model("nextitnet").learner(train, CPUS[:1])
    initial_state = state = learner.init(KEY)
    epoch_state, stats = learner.epoch(initial_state, KEY)
    for batch in learner.batches(KEY):
        state, _ = learner.step(state, batch, KEY)
    assert_trees_close(epoch_state, state, 1e-4)
    state = learner.init(KEY)
    for block in learner.blocks(KEY):
        state, _ = learner.run(state, block, KEY)
    assert_trees_equal(epoch_state, state)
    assert stats.targets == len(train) - len(train.users)
    assert_trees_equal(learner.epoch(initial_state, KEY)[0], epoch_state)


def test_prefetch_builds_the_first_block_in_the_background_and_gives_the_same_result(train, monkeypatch):
    learner, threads = create_small_model("nextitnet").learner(train, CPUS[:2]), queue.SimpleQueue()
    initial_state, build_blocks = learner.init(KEY), packed.PackedRows.blocks
    expected = learner.epoch(initial_state, KEY)

    def record_thread(*arguments):
        threads.put(threading.current_thread())
        yield from build_blocks(*arguments)

    monkeypatch.setattr(packed.PackedRows, "blocks", record_thread)
    monkeypatch.setattr(packed, "CHUNK_POSITIONS", 1)
    for key in (KEY, jax.random.key(1)):
        learner.prefetch(key)
        assert threads.get(timeout=60) is not threading.current_thread()
    assert_trees_equal(learner.epoch(initial_state, KEY), expected)
    assert threads.empty()


@pytest.mark.parametrize("value", [1, np.nan, -np.inf])
def test_finiteness_check_reads_host_arrays_replicas_and_every_shard(value):
    devices, table = Devices(CPUS), np.ones((8, 2), np.float32)
    table[-1, -1] = value
    for leaf in (table, devices.replicate(table), devices.replicate(devices.split_table(table))):
        assert has_finite_values({"step": np.int32(3), "table": leaf}) == (value == 1)


def test_prefetcher_propagates_errors_to_the_caller():
    prefetcher = Prefetcher(1 / divisor for divisor in (1, 0))
    assert next(prefetcher) == 1
    with pytest.raises(ZeroDivisionError):
        next(prefetcher)


def test_hosts_that_select_different_kernels_all_use_xla(train, monkeypatch):
    model = create_small_model("nextitnet").resolve(train)
    devices = type("TwoHosts", (Devices,), {"local": Devices(CPUS[:1])})(CPUS[:2])
    monkeypatch.setattr(stack_learner, "choose_implementation", lambda *shape, **options: "hopper")
    for is_same, expected in ((True, ("hopper", {"convolution": "xla"})), (False, ("chunked", {}))):
        monkeypatch.setattr(
            stack_learner.multihost, "is_same_on_all_hosts", lambda choices, is_same=is_same: is_same
        )
        assert stack_learner._select_implementations(model, 16, 60, devices, devices.hardware) == expected


def test_progress_is_reported_between_blocks(train):
    learner = dataclasses.replace(
        create_small_model("nextitnet").learner(train, CPUS[:1]), flops_per_step=1e20
    )
    reports = []
    learner.epoch(
        learner.init(KEY), KEY, lambda fraction, stats: reports.append((fraction, float(stats.targets)))
    )
    step_count = learner.batch_source.step_count
    assert [fraction for fraction, _ in reports] == pytest.approx(
        [step / step_count for step in range(1, step_count)]
    )
    assert 0 < reports[0][1] < reports[-1][1]


@pytest.mark.parametrize("name", ["nextitnet", "bpr", "fbgd", "ials"])
def test_accelerator_branches_give_the_same_params_as_cpu_branches(train, name, monkeypatch):
    def train_one_epoch():
        learner = create_small_model(name).learner(train, CPUS[:1])
        return learner.params(learner.epoch(learner.init(KEY), KEY)[0])

    def call_default_branch(*arguments, cpu, default):
        called_branches.append(default)
        return default(*arguments)

    expected, called_branches = train_one_epoch(), []
    monkeypatch.setattr(jax.lax, "platform_dependent", call_default_branch)
    monkeypatch.setattr("jaxrec.models.whole_data.sweeps.MAX_HOST_SWEEP_SIZE", 0)
    with PATCHED_TRACING(True):
        actual = train_one_epoch()
    assert called_branches
    assert_trees_close(actual, expected, 1e-3)


@pytest.mark.parametrize(
    ("hardware", "platform", "marker"),
    [(Hardware("gpu", 9), "cuda", "mosaic_gpu"), (Hardware("tpu"), "tpu", "bf16")],
    ids=["hopper", "tpu"],
)
@pytest.mark.parametrize("shard_tables", [False, True])
def test_step_lowers_for_accelerators(hardware, platform, marker, shard_tables):
    if platform == "cuda" and jax.__version_info__ < (0, 11):
        pytest.skip("the kernel needs JAX 0.11")
    devices = type("MockDevices", (Devices,), {"hardware": hardware})(CPUS[:2], shard_tables)
    train = jaxrec.Interactions.from_sequences(np.arange(9001 * 7).reshape(-1, 7) % 9001)
    learner = jaxrec.NextItNet(dim=100, item_bias=True).resolve(train).build_learner(train, devices)
    code = learner.lower(learner.init(KEY), KEY, platform).as_text()
    assert marker in code
    assert ("reduce_scatter" in code) == shard_tables


@pytest.mark.gpu
def test_large_catalogue_is_learned_through_a_fused_softmax():
    split = jaxrec.split(
        jaxrec.Interactions.from_sequences(np.arange(9001 * 40).reshape(-1, 10) % 9001), "last"
    )
    model = jaxrec.NextItNet(dim=50, learning_rate=0.01, weight_decay=0, look_ahead=0)
    recommender = jaxrec.fit(model, split.train, epochs=4, progress=False)
    if Devices().hardware.capability >= 8:
        assert recommender.record["softmax"] in ("hopper", "cudnn")
    assert jaxrec.evaluate(recommender, split.test)["recall@10"] > 0.9


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model",
    [
        jaxrec.BPR(sampler="adaptive", rho=0.3),
        jaxrec.LambdaFM(rho=0.1),
        jaxrec.LambdaFM(sampler="weighted"),
        jaxrec.GBPR(),
    ],
)
def test_pairs_and_negatives_are_sampled_on_a_gpu(model):
    split = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), "last")
    recommender = jaxrec.fit(model, split.train, epochs=30, progress=False)
    assert jaxrec.evaluate(recommender, split.test)["recall@10"] > 0.6


@pytest.mark.gpu
@pytest.mark.parametrize("name", jaxrec.MODELS)
def test_every_model_fits_evaluates_and_recommends_on_a_gpu(name):
    split = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), "last")
    recommender = fit(create_small_model(name), split.train, validation=split.validation, epochs=10)
    score = jaxrec.evaluate(recommender, split.validation)["ndcg@10"]
    assert score > 0
    assert recommender.record["best_score"] == pytest.approx(score, abs=0.01)
    assert len(recommender.recommend(user=split.train.users.ids[0], k=5)) == 5
