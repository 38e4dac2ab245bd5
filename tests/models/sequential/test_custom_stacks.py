"""A custom stack gives the same query vectors alone, batched and exported, whether or not it masks segments."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import create_random_recommender, create_small_model, make_cyclic_histories

import jaxrec
from jaxrec.data.queries import Queries
from jaxrec.distributed.devices import Devices
from jaxrec.layers.convolution import CausalConv, shift_within_segment
from jaxrec.models.sequential.base import SequenceModel
from jaxrec.serving.requests import Request

TRAIN = jaxrec.Interactions.from_sequences(make_cyclic_histories(40))
LENGTH = 70


class UnmaskedStack(nn.Module):
    @nn.compact
    def __call__(self, x, segment_positions, seeds=None):
        return x + nn.Conv(x.shape[-1], (3,), padding="CAUSAL")(x)


class PartiallyCachedStack(nn.Module):
    @nn.compact
    def __call__(self, x, segment_positions, seeds=None):
        return CausalConv(x.shape[-1], 2)(x, segment_positions) + shift_within_segment(
            x, segment_positions, 2
        )


def encode_histories(recommender, histories):
    queries, _ = recommender.query_builder.build_queries([Request(history) for history in histories])
    return recommender.model.encode(recommender.params, queries, Devices(jax.devices()[:1]))


@pytest.mark.parametrize(
    ("base", "stack_class"), [(SequenceModel, UnmaskedStack), (jaxrec.NextItNet, PartiallyCachedStack)]
)
def test_custom_stack_encodes_each_history_independently(base, stack_class):
    @dataclass(frozen=True, kw_only=True)
    class CustomModel(base):
        name = "custom"

        def stack(self, dtype=jnp.float32):
            return stack_class()

    recommender = create_random_recommender(CustomModel(dim=8, length=LENGTH), TRAIN)
    rng = np.random.default_rng(0)
    histories = [rng.integers(len(TRAIN.items), size=length) for length in (1, 2, 60, 5, 65, 66, 90, 1)]
    # The stacks read three events, so nothing earlier may matter.
    expected = [encode_histories(recommender, [TRAIN.items.ids[history[-3:]]])[0] for history in histories]
    actual = encode_histories(recommender, [TRAIN.items.ids[history] for history in histories])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    padded = np.stack([np.pad(history, (LENGTH, 0), constant_values=-1)[-LENGTH:] for history in histories])
    exported = jax.jit(recommender.model.encode_padded)(recommender.params, padded, np.full(len(padded), -1))
    np.testing.assert_allclose(exported, expected, atol=1e-5)


def test_declared_event_column_reaches_the_network():
    @dataclass(frozen=True, kw_only=True)
    class ScaledInputs(jaxrec.GRURec):
        event_columns = ("scales",)

        def build_inputs(self, rows, batch, seeds):
            x, *arguments = super().build_inputs(rows, batch, seeds)
            return x * batch.columns.get("scales", jnp.ones(x.shape[:2]))[..., None], *arguments

    train = TRAIN.with_columns(scales=np.zeros(len(TRAIN), np.float32))
    model = ScaledInputs(dim=8, outer_norm=False, label_smoothing=0).resolve(train)
    learner, key = model.learner(train, jax.devices()[:1]), jax.random.key(0)
    state = learner.init(key)
    # A GRU with zero biases maps zero inputs to zero outputs, so every item has the same score.
    _, stats = learner.step(state, next(learner.batches(key)), key)
    assert stats.loss == pytest.approx(np.log(len(train.items)), rel=1e-6)
    queries = Queries(np.arange(len(train.users)), train.histories, train.columns)
    params = learner.params(state)
    assert not model.encode(params, queries, learner.devices).any()
    assert model.encode(params, replace(queries, columns=TRAIN.columns), learner.devices).any()


def test_subclass_that_inherits_the_stack_still_uses_the_cache():
    class Renamed(jaxrec.GRURec):
        name = "renamed"

    assert Renamed().window is None


@pytest.mark.parametrize("name", ["nextitnet", "sasrec", "gru4rec", "caser"])
def test_inference_uses_the_matmul_precision_of_the_export(name, monkeypatch):
    programs = []

    class InterceptedError(Exception):
        pass

    def trace_and_stop(self, function):
        def trace(shard, params):
            programs.append(jax.jit(function).lower(jax.tree.map(lambda x: x[0], shard), params).as_text())
            raise InterceptedError

        return trace

    recommender = create_random_recommender(
        create_small_model(name, dim=6), TRAIN
    )  # No other test has compiled this width.
    monkeypatch.setattr(Devices, "map", trace_and_stop)
    with pytest.raises(InterceptedError):
        encode_histories(recommender, [TRAIN.items.ids[:3]])
    matmuls = [line for line in programs[0].splitlines() if "dot_general" in line]
    assert matmuls and all("HIGHEST" in line for line in matmuls)
