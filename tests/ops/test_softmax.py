"""Each implementation of the log-partition against float64 autodiff of its definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import sample_normal

from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import Hardware
from jaxrec.ops import softmax
from jaxrec.ops.softmax import ExcludedItems, choose_implementation, log_partition, xla
from jaxrec.ops.softmax.cudnn import compute_with_attention

HOPPER, AMPERE = Hardware("gpu", 9), Hardware("gpu", 8)
BFLOAT16_ERROR = 1e-2
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernel needs JAX 0.11")


class TinyCache(Hardware):
    tile_size = 1  # Every chunk has the minimum number of rows.


def create_inputs(row_count, item_count, width, biased, implementation=None):
    rng = np.random.default_rng(row_count + item_count + width)
    hidden, table = rng.normal(size=(row_count, width)), rng.normal(size=(item_count, width)) * 2 / width**0.5
    weights = rng.uniform(0.5, 2, row_count) * (rng.random(row_count) > 0.3)
    weights[0] = 1
    # Far below zero, so that a padding column with a logit of 0 would take all the probability.
    hidden[:, 0], table[:, 0] = 2, -4
    if (
        implementation == "hopper"
    ):  # It rounds in base 2, and this column would shift all logits by its error.
        hidden[:, 0] = 3 / np.log2(np.e)
    arrays = hidden, table, weights, rng.normal(size=item_count) if biased else None
    return jax.tree.map(np.float32, arrays)


def compute_reference(arguments, allowed=True):
    def compute_log_partition(hidden, table, weights, bias):
        logits = hidden @ table.T + (0 if bias is None else bias)
        return weights @ jax.nn.logsumexp(jnp.where(allowed, logits, -jnp.inf), axis=1)

    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        doubles = jax.tree.map(np.float64, arguments)
        return jax.device_get(jax.jit(jax.value_and_grad(compute_log_partition, (0, 1, 2, 3)))(*doubles))


def compute_with_gradients(arguments, **options):
    return jax.jit(jax.value_and_grad(functools.partial(log_partition, **options), (0, 1, 2, 3)))(*arguments)


def assert_matches(actual, expected, tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        assert np.linalg.norm(np.float64(a) - b) <= tolerance * np.linalg.norm(b)


@pytest.fixture
def emulate_cudnn(monkeypatch):
    monkeypatch.setitem(
        softmax.IMPLEMENTATIONS, "cudnn", functools.partial(compute_with_attention, implementation="xla")
    )


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(xla, "MIN_CHUNK_ROWS", 32)


@pytest.fixture
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


SHAPES = [(1, 1, 3), (67, 301, 13), (200, 128, 64)]


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["plain", "chunked"])
def test_dense_implementations(name, shape, biased, exact_products):
    arguments = create_inputs(*shape, biased)
    assert_matches(
        compute_with_gradients(arguments, implementation=name, hardware=TinyCache()),
        compute_reference(arguments),
        1e-5,
    )


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_algebra(shape, biased, emulate_cudnn):
    arguments = create_inputs(*shape, biased)
    assert_matches(
        compute_with_gradients(arguments, implementation="cudnn"),
        compute_reference(arguments),
        BFLOAT16_ERROR,
    )


@pytest.mark.parametrize(
    ("shape", "biased"),
    [((1, 1, 3), False), ((67, 301, 13), True), ((5, 2100, 64), False), ((70, 65, 130), True)],
    ids=["smallest", "odd", "split columns", "wide"],
)
def test_hopper_kernel(hopper, shape, biased):
    arguments = create_inputs(*shape, biased, "hopper")
    assert_matches(
        compute_with_gradients(arguments, implementation="hopper"),
        compute_reference(arguments),
        BFLOAT16_ERROR,
    )


def assert_extra_logits_match(implementation, hardware, tolerance):
    hidden, table, weights, bias = create_inputs(67, 301, 13, True, implementation)
    hidden[:, 0] = 0
    arguments = hidden, table, weights, bias, 8 + 2 * sample_normal(67)  # About half of the probability.

    def compute_expected(hidden, table, weights, bias, extra_logits):
        return weights @ jax.nn.logsumexp(jnp.column_stack([hidden @ table.T + bias, extra_logits]), axis=1)

    def compute_actual(*arguments):
        return log_partition(
            *arguments[:4], extra_logits=arguments[4], implementation=implementation, hardware=hardware
        )

    results = (
        jax.jit(jax.value_and_grad(f, range(5)))(*arguments) for f in (compute_actual, compute_expected)
    )
    assert_matches(*results, tolerance)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("plain", 1e-5), ("chunked", 1e-5), ("cudnn", 3 * BFLOAT16_ERROR)]
)
def test_extra_logits_share_the_softmax(name, tolerance, emulate_cudnn, exact_products):
    assert_extra_logits_match(name, TinyCache(), tolerance)


def test_hopper_kernel_with_extra_logits(hopper):
    assert_extra_logits_match("hopper", Hardware(), BFLOAT16_ERROR)


@needs_mosaic
def test_float32_products_rule_out_the_fused_kernels():
    assert choose_implementation(4096, 1_000_000, 64, Hardware("gpu", 9, precision="float32")) == "chunked"


def test_hopper_kernel_reuses_its_stages(hopper, monkeypatch):
    monkeypatch.setattr("jaxrec.ops.softmax.hopper_kernel.MAX_SPLITS", 1)
    hidden, table, weights, bias = create_inputs(7, 1500, 64, True)
    arguments = hidden / 4, table, weights, bias
    assert_matches(
        compute_with_gradients(arguments, implementation="hopper"),
        compute_reference(arguments),
        BFLOAT16_ERROR,
    )


@pytest.mark.parametrize(
    ("product", "bias_offset"),
    [(1000, 0), (-1000, 0), (0, 1000), (0, -1000), (59, 0), (-59, 0)],
    ids=["large", "small", "large bias", "small bias", "largest unshifted", "smallest unshifted"],
)
def test_hopper_kernel_with_extreme_logits(hopper, product, bias_offset):
    """Column 0 adds `product` to all logits. Its factors are exact in bfloat16, or equal for all items."""
    hidden, table, weights, bias = create_inputs(9, 700, 16, True)
    hidden[:, 0] = np.sign(product) * 32 / np.log2(np.e)
    table[:, 0] = np.round(abs(product) / 32 * np.log2(np.e) * 4) / 4
    arguments = hidden, table / np.float32([1] + [8] * 15), weights, bias + np.float32(bias_offset)
    assert_matches(
        compute_with_gradients(arguments, implementation="hopper"),
        compute_reference(arguments),
        BFLOAT16_ERROR,
    )


def test_hopper_kernel_with_a_loose_bound(hopper):
    """The longest row and the longest item are orthogonal, so their norms say nothing of the logits."""
    hidden, table, weights, bias = create_inputs(9, 700, 16, True)
    hidden[:, 1:3], table[:, 1:3] = (1000, 0), (0, 1024)
    arguments = hidden / 4, table, weights, bias
    assert_matches(
        compute_with_gradients(arguments, implementation="hopper"),
        compute_reference(arguments),
        BFLOAT16_ERROR,
    )


def test_hopper_kernel_with_every_row_masked(hopper):
    hidden, table, weights, bias = create_inputs(9, 70, 16, True)
    value, gradients = compute_with_gradients((hidden, table, 0 * weights, bias), implementation="hopper")
    assert value == 0
    assert not any(np.any(gradients[index]) for index in (0, 1, 3))


@needs_mosaic
@pytest.mark.parametrize("width", [13, 64, 100, 192, 256])
def test_hopper_kernel_lowers_and_is_chosen(width):
    assert choose_implementation(4097, 1_000_003, width, HOPPER, biased=True) == "hopper"


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 3), (1001, 20_001, 100), (2048, 9000, 64), (200, 700, 130), (333, 5000, 246)]
)
@pytest.mark.parametrize("name", softmax.IMPLEMENTATIONS)
def test_implementation_matches_reference_on_gpu(name, shape, biased):
    hardware = Devices().hardware
    if (name == "hopper" or (name == "cudnn" and shape[2] > 120)) and hardware.capability != 9:
        pytest.skip("needs Hopper")
    if name == "cudnn" and hardware.capability < 8:
        pytest.skip("needs Ampere")
    arguments = create_inputs(*shape, biased, name)
    assert_matches(
        compute_with_gradients(arguments, implementation=name, hardware=hardware),
        compute_reference(arguments),
        3 * BFLOAT16_ERROR,
    )


@pytest.mark.parametrize("name", ["plain", "chunked"])
def test_excluded_items_have_zero_probability(name, exact_products):
    rng = np.random.default_rng(0)
    items = rng.integers(0, 40, (7, 11))
    segment_positions = np.tile([0, 1, 2, 3, 0, 0, 1, 2, 3, 4, 5], (7, 1))
    allowed = np.ones((7, 11, 40), bool)
    for row, position in np.ndindex(7, 11):
        allowed[row, position, items[row, position - segment_positions[row, position] : position + 1]] = False
    arguments = create_inputs(77, 40, 8, True)
    actual = compute_with_gradients(
        arguments, excluded=ExcludedItems(items, segment_positions), implementation=name, hardware=TinyCache()
    )
    assert_matches(actual, compute_reference(arguments, allowed.reshape(77, 40)), 1e-5)


def test_fused_implementation_rejects_excluded_items():
    excluded = ExcludedItems(np.zeros((1, 4), int), np.zeros((1, 4), int))
    with pytest.raises(ValueError, match="requires an implementation in"):
        log_partition(*create_inputs(4, 5, 8, False), excluded, implementation="hopper")


@pytest.mark.parametrize(("name", "tolerance"), [("plain", 1e-5), ("chunked", 1e-5), ("cudnn", 3e-2)])
def test_sharded_table_matches_reference(name, tolerance, emulate_cudnn):
    hidden, table, weights, bias = arguments = create_inputs(72, 118, 16, True)
    op = functools.partial(log_partition, implementation=name, hardware=TinyCache())
    devices = Devices(jax.devices("cpu"))
    compute_with_gradients = devices.map(
        lambda rows, table, bias: jax.value_and_grad(op, (0, 1, 2, 3))(rows[0], table, rows[1], bias)
    )
    values, gradients = compute_with_gradients(
        devices.shard((hidden, weights)), *map(devices.split_table, (table, bias))
    )
    merged = [np.asarray(gradient).reshape(x.shape) for gradient, x in zip(gradients, arguments, strict=True)]
    assert_matches((values.sum(), merged), compute_reference(arguments), tolerance)


def test_chunked_memory_does_not_grow_with_the_rows():
    def measure_scratch_bytes(rows):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, 8), (50_000, 8), (rows,))]
        return (
            jax.jit(jax.grad(log_partition, (0, 1)))
            .lower(*shapes)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert measure_scratch_bytes(16_384) < 1.2 * measure_scratch_bytes(1024)


@pytest.mark.parametrize(
    ("shape", "hardware", "options", "expected"),
    [
        ((100, 500, 64), Hardware(), {}, "plain"),
        ((1600, 12_000, 64), Hardware(), {}, "chunked"),
        pytest.param((25_600, 3416, 64), HOPPER, {}, "hopper", marks=needs_mosaic),
        ((25_600, 3416, 64), AMPERE, {}, "plain"),
        ((12_800, 200_000, 64), HOPPER, {"excludes": True}, "chunked"),
        ((12_800, 200_000, 512), HOPPER, {}, "chunked"),
        ((12_800, 200_000, 128), AMPERE, {"biased": True}, "chunked"),
        ((12_800, 200_000, 64), Hardware("tpu"), {}, "chunked"),
    ],
)
def test_implementation_is_selected_by_shape_and_device(shape, hardware, options, expected):
    assert choose_implementation(*shape, hardware, **options) == expected


def test_lowering_error_falls_back_to_next_implementation(monkeypatch, caplog, emulate_cudnn):
    def raise_lowering_error(inputs):
        raise RuntimeError("no such instruction")

    monkeypatch.setitem(softmax.IMPLEMENTATIONS, "hopper", raise_lowering_error)
    assert choose_implementation.__wrapped__(512, 20_000, 64, HOPPER) == "cudnn"
    assert "hopper softmax kernel is not used: it raised RuntimeError (no such instruction)" in caplog.text


@pytest.mark.parametrize("implementation", ["plain", "chunked"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_inputs_get_gradients_of_their_type(implementation, dtype):
    shapes = (4, 8), (10, 8), (4,), (10,)
    inputs = [jnp.abs(sample_normal(*shape)).astype(dtype) for shape in shapes]
    evaluate = jax.jit(
        jax.value_and_grad(functools.partial(log_partition, implementation=implementation), (0, 1, 2, 3))
    )
    value, gradients = evaluate(*inputs)
    expected_value, expected_gradients = evaluate(*(x.astype(jnp.float32) for x in inputs))
    assert value == pytest.approx(expected_value)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(np.float32(actual), expected, rtol=0.01, atol=1e-4)


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="the kernel runs from JAX 0.11")
def test_warning_names_required_jax_version(caplog):
    assert choose_implementation.__wrapped__(64, 64, 64, HOPPER) == "plain"
    assert "needs JAX 0.11 and so Python 3.12" in caplog.text
