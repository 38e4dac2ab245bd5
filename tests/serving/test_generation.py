import jax
import numpy as np
import pytest
from helpers import (
    ITEM_COUNT,
    create_random_recommender,
    create_small_model,
    make_cyclic_histories,
    score_all_items,
)
from scipy import stats

from jaxrec import InputError, Interactions
from jaxrec.models.sequential import inference

TRAIN = Interactions.from_sequences(make_cyclic_histories())
HISTORY = ["13", "14", "15"]


@pytest.fixture(scope="module")
def recommender():
    return create_random_recommender(create_small_model("nextitnet", dilations=(1, 4, 8)), TRAIN)


@pytest.mark.parametrize("event_count", [1, 64, 300])
def test_cached_steps_match_full_forward_pass(recommender, event_count):
    history = np.random.default_rng(0).integers(0, ITEM_COUNT, event_count).tolist()
    sequence = recommender.generate(history, length=90, temperature=2.0)
    expected = [
        score_all_items(recommender, history + sequence.items[:step])[int(item)]
        for step, item in enumerate(sequence.items)
    ]
    np.testing.assert_allclose(sequence.scores, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["nextitnet", "gated-scan", "gru4rec"])
def test_each_step_reads_one_event_and_a_fixed_size_cache(name, monkeypatch):
    calls, original = [], inference._encode_last_position

    def record_call(model, params, batch, cache):
        calls.append((batch.items.size, sum(x.size for x in jax.tree.leaves(cache))))
        return original(model, params, batch, cache)

    record_call.eval_shape = original.eval_shape
    monkeypatch.setattr(inference, "_encode_last_position", record_call)
    create_random_recommender(create_small_model(name), TRAIN).generate(HISTORY, length=200)
    assert len(calls) == 200
    assert set(calls[1:]) == {(1, calls[0][1])}


@pytest.mark.parametrize(("temperature", "top_k"), [(0.5, None), (None, 4), (3.0, 7)])
def test_samples_follow_softmax_of_top_k_scores(temperature, top_k):
    """With identical input embeddings, every step of a Markov chain has the same distribution."""
    markov_chain = create_random_recommender(create_small_model("fmc"), TRAIN)
    markov_chain = markov_chain.with_contents(
        params=markov_chain.params
        | {"embedding": np.tile(markov_chain.params["embedding"][:1], (ITEM_COUNT, 1))}
    )
    logits = score_all_items(markov_chain, [0])
    top_items = np.argsort(-logits)[:top_k]
    samples = markov_chain.generate([0], length=2000, temperature=temperature, top_k=top_k, seed=1).items
    counts = np.bincount(np.array(samples, int), minlength=ITEM_COUNT)[top_items]
    probabilities = np.exp(logits[top_items] / (temperature or 1))
    assert stats.chisquare(counts, 2000 * probabilities / probabilities.sum()).pvalue > 1e-3


def test_seed_is_deterministic_and_top_k_one_is_greedy(recommender):
    first, same_seed, other_seed = (
        recommender.generate(HISTORY, temperature=1, seed=seed) for seed in (1, 1, 2)
    )
    assert first == same_seed != other_seed
    assert recommender.generate(HISTORY, top_k=1, seed=5) == recommender.generate(HISTORY)
    assert recommender.generate(HISTORY, temperature=1e-30).items == recommender.generate(HISTORY).items


def test_generation_without_repeats_stops_when_candidates_are_exhausted(recommender):
    sequence = recommender.generate([*HISTORY, "novel"], length=1000, top_k=5, repeats=False, deny=[0])
    assert sorted(sequence.items + HISTORY, key=int) == [str(item) for item in range(1, ITEM_COUNT)]
    assert sequence.unknown == ["novel"]
    assert recommender.generate(HISTORY, allow=["13"], length=3).items == ["13"] * 3
    assert recommender.generate(HISTORY, allow=[]).items == []


def test_unknown_history_falls_back_to_popularity(recommender):
    sequence = recommender.generate(["novel"], length=3, repeats=False)
    assert (sequence.source, sequence.items) == ("popularity", recommender.recommend(k=3).items)


@pytest.mark.parametrize(
    "arguments",
    [
        {"length": 0},
        {"length": 10**9},
        {"top_k": 0},
        {"temperature": -1},
        {"temperature": np.nan},
        {"seed": -1},
    ],
)
def test_invalid_argument_is_named_in_error(recommender, arguments):
    with pytest.raises(InputError, match=f"^`?{next(iter(arguments))}`? must be"):
        recommender.generate(HISTORY, **arguments)


def test_nan_scores_raise(recommender):
    with pytest.raises(InputError, match="NaN"):
        recommender.with_contents(params=jax.tree.map(lambda x: x * np.nan, recommender.params)).generate(
            HISTORY
        )
