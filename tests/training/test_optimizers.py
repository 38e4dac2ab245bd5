"""The learning rate schedule and Muon, against their formulas."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_equal, create_small_model, fit, make_cyclic_histories, sample_normal

import jaxrec
from jaxrec.training.flatten_params import flatten_dense_params
from jaxrec.training.optimizers import build_schedule

KEY = jax.random.key(0)
TRAIN = jaxrec.Interactions.from_sequences(make_cyclic_histories(user_count=40))


@pytest.mark.parametrize(
    ("schedule_type", "expected"),
    [("constant", [0.5, 2, 2, 2]), ("linear", [0.5, 1.525, 0.1, 0.1]), ("cosine", [0.5, 1.72175, 0.1, 0.1])],
)
def test_rate_warms_up_and_decays_to_its_floor(schedule_type, expected):
    schedule = build_schedule(2.0, schedule_type, warmup_steps=3, decay_steps=100)
    np.testing.assert_allclose(jax.jit(jax.vmap(schedule))(np.array([0, 25, 100, 900])), expected, rtol=1e-5)


def test_muon_orthogonalizes_only_the_kernels_of_the_stack():
    model = create_small_model("nextitnet", blocks=1, recurrent_block=True, warmup_steps=0, weight_decay=0)
    objective = model.learner(TRAIN).objective
    gradient = jax.tree.map(lambda x: sample_normal(*x.shape), jax.eval_shape(objective.init, KEY))

    @jax.jit
    def compute_update(gradient):
        flat, unflatten = flatten_dense_params(gradient, objective)
        optimizer = objective.optimizer()
        return unflatten(flat), unflatten(optimizer.update(flat, optimizer.init(flat), flat)[0])

    restored, update = compute_update(gradient)
    assert_trees_equal(restored, gradient)
    for (path, actual), x in zip(jax.tree.leaves_with_path(update), jax.tree.leaves(gradient), strict=True):
        expected = np.sign(x)
        if path[-1].key == "kernel":
            left, values, right = np.linalg.svd(np.float64(x) / np.linalg.norm(x), full_matrices=False)
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            expected = 0.2 * max(x.shape) ** 0.5 * (left * values) @ right
        np.testing.assert_allclose(actual, -model.learning_rate * expected, atol=2e-5)


def test_training_ends_with_the_decay_unless_epochs_is_given():
    model = create_small_model("nextitnet", decay_epochs=2)
    assert [fit(model, TRAIN, epochs=epochs).record["epochs"] for epochs in (None, 3)] == [2, 3]
    with pytest.raises(jaxrec.InputError, match="'decay_epochs' applies only when"):
        jaxrec.NextItNet(schedule_type="constant", decay_epochs=2).resolve(TRAIN)


def test_dtype_sets_the_type_of_the_products():
    def has_bfloat16(dtype):
        learner = create_small_model("grurec", dtype=dtype).learner(TRAIN, jax.devices("cpu")[:1])
        return "bf16" in learner.lower_epoch(KEY).as_text()

    assert (has_bfloat16("bfloat16"), has_bfloat16("auto")) == (True, False)
