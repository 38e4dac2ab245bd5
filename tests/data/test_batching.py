import numpy as np
import pytest

from jaxrec.data.array_utils import stable_argsort
from jaxrec.data.batching.batch import EventSequences
from jaxrec.data.batching.packed import PackedRows
from jaxrec.data.batching.streams import SequenceStreams, merge_shared_spans
from jaxrec.data.batching.windows import Windows
from jaxrec.data.pairs import item_counts
from jaxrec.data.ragged import Ragged


def create_numbered_sequences(lengths):
    """Returns sequences in which each item index equals its event index."""
    return Ragged.from_lengths(np.arange(sum(lengths), dtype=np.int32), np.array(lengths))


def collect_epoch(source, rng=None):
    """Returns the items, segment positions and targets of one epoch, each [steps, B, ...]."""
    blocks = source.blocks(rng or np.random.default_rng(0), 1)
    return [np.concatenate(field) for field in zip(*(block[:3] for block in blocks), strict=True)]


def list_examples(source):
    items, _, targets = (x.reshape(-1, x.shape[-1]).tolist() for x in collect_epoch(source))
    return [(inputs, expected) for inputs, expected in zip(items, targets, strict=True) if expected[0] >= 0]


@pytest.mark.parametrize("seed", range(20))
def test_packed_epoch_has_each_target_once_with_correct_positions(seed):
    rng = np.random.default_rng(seed)
    sequences = create_numbered_sequences([2, *rng.integers(1, 15, rng.integers(0, 200))])
    source = PackedRows(
        EventSequences(sequences), batch_size=rng.integers(1, 6), length=rng.integers(1, 12), horizon=3
    )
    items, positions, targets = collect_epoch(source, rng)
    assert items.shape == (source.step_count, source.batch_size, source.length)

    is_valid, sequence_ids = targets[..., 0] >= 0, sequences.compute_row_ids()
    assert sorted(targets[is_valid, 0]) == sorted(set(sequences.values) - set(sequences.starts))
    following = items[is_valid, None] + np.arange(1, 4)
    np.testing.assert_array_equal(
        targets[is_valid],
        np.where(following < sequences.stops[sequence_ids[items[is_valid]], None], following, -1),
    )
    column_indices = np.broadcast_to(np.arange(source.length), positions.shape)
    np.testing.assert_array_equal(
        positions[is_valid],
        np.minimum(items - sequences.starts[sequence_ids[items]], column_indices)[is_valid],
    )
    assert (targets[~is_valid] == -1).all()
    assert is_valid.any(axis=(1, 2)).all() or source.batch_size == 1


def test_step_group_size_does_not_change_batches():
    source = PackedRows(EventSequences(create_numbered_sequences([9] * 30)), batch_size=4, length=5)
    single, triple = (
        np.concatenate([b.items for b in source.blocks(np.random.default_rng(0), n)]) for n in (1, 3)
    )
    np.testing.assert_array_equal(single, triple)


@pytest.mark.parametrize("step_count", [1, 127, 131, 1009, 99_991])
def test_step_count_rounding_is_small_and_divisible(step_count):
    events = EventSequences(create_numbered_sequences([step_count + 1]))
    rounded = PackedRows(events, batch_size=1, length=1).step_count
    assert step_count <= rounded < 1.02 * step_count
    assert max(size for size in range(1, 129) if rounded % size == 0) >= min(step_count, 64)


@pytest.mark.parametrize(
    "values", [[0], [-5, 3, 9], [-(10**9), 10**18, 10**18 + 10**9], [-9 * 10**18, 1, 9 * 10**18]]
)
def test_stable_argsort_matches_numpy(values):
    keys = np.random.default_rng(0).choice(values, 200)
    np.testing.assert_array_equal(stable_argsort(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("batch_size", [1, 2, 3, 7, 64, 500])
def test_session_parallel_streams_match_reference(batch_size):
    rng = np.random.default_rng(batch_size)
    sequences = create_numbered_sequences(rng.integers(1, 9, 200))
    order = rng.permutation(200)
    source = SequenceStreams.create_session_parallel(EventSequences(sequences), order, batch_size)
    items, positions, targets = (x.reshape(len(x), batch_size) for x in collect_epoch(source))

    queue = [
        list(enumerate(sequences.get_row(sequence_id)[:-1]))
        for sequence_id in order
        if sequences.lengths[sequence_id] > 1
    ]
    streams = [[] for _ in range(batch_size)]
    for step in range(len(items)):
        streams = [stream or (queue.pop(0) if queue else []) for stream in streams]
        assert list(zip(positions[step], items[step], strict=True)) == [
            stream.pop(0) if stream else (0, -1) for stream in streams
        ]
    np.testing.assert_array_equal(targets, np.where(items < 0, -1, items + 1))
    assert sorted(targets[targets >= 0]) == sorted(set(sequences.values) - set(sequences.starts))


@pytest.mark.parametrize(
    "create_streams", [SequenceStreams.create_concatenated, SequenceStreams.create_unsplit]
)
@pytest.mark.parametrize("seed", range(5))
def test_streams_hold_each_sequence_contiguously(create_streams, seed):
    rng = np.random.default_rng(seed)
    sequences = create_numbered_sequences(rng.integers(1, 6, rng.integers(1, 40)))
    streams = create_streams(
        EventSequences(sequences, users=np.arange(len(sequences))), batch_size=3, width=5
    )
    batches = [(batch.items, batch.segment_position, batch.users) for batch in streams.iter_batches(5)]
    items, positions, users = (np.hstack(arrays).ravel() for arrays in zip(*batches, strict=True))
    slice_width = 5 if create_streams == SequenceStreams.create_unsplit else streams.step_count
    assert len(streams.start_positions) == len(sequences)
    for sequence_id, length in enumerate(sequences.lengths):
        indices = streams.start_positions[sequence_id] + np.arange(length)
        assert list(items[indices]) == list(sequences.get_row(sequence_id))
        assert list(positions[indices]) == list(range(length))
        assert set(users[indices]) == {sequence_id}
        assert len(set(indices // slice_width)) == 1
    assert (items >= 0).sum() == len(sequences.values)


@pytest.mark.parametrize(
    ("window", "slides", "expected"),
    [
        (None, True, [(0, 9), (10, 12), (10, 11)]),
        (3, True, [(0, 4), (6, 9), (10, 12), (10, 11)]),
        (3, False, [(0, 3), (1, 4), (6, 9), (10, 12), (10, 11)]),
    ],
)
def test_prefixes_of_one_history_share_a_span(window, slides, expected):
    histories = Ragged(np.arange(12), np.array([0, 0, 0, 0, 10, 10]), np.array([2, 3, 4, 9, 12, 11]))
    spans, span_indices = merge_shared_spans(histories, window, slides)
    assert list(zip(spans.starts, spans.stops, strict=True)) == expected
    assert (
        (spans.starts[span_indices] < histories.stops) & (histories.stops <= spans.stops[span_indices])
    ).all()


def test_item_counts_of_overlapping_prefixes_match_bincount():
    values = np.random.default_rng(0).integers(0, 7, 9000).astype(np.int32)
    spans = [(0, stop) for stop in range(0, 8500, 13)] + [(0, 5), (8500, 8500), (8500, 8501), (8500, 9000)]
    expected = [np.bincount(values[start:stop], minlength=7) for start, stop in spans]
    np.testing.assert_array_equal(item_counts(Ragged(values, *np.transpose(spans)), 7).toarray(), expected)


def test_sliding_windows_match_caser():
    events = EventSequences(create_numbered_sequences([6, 3, 1, 2]))
    assert sorted(list_examples(Windows.create_sliding(events, 3, length=3, horizon=2, partial=False))) == [
        ([-1, -1, 6], [7, 8]),
        ([-1, -1, 10], [11, -1]),
        ([0, 1, 2], [3, 4]),
        ([1, 2, 3], [4, 5]),
    ]
    partial = list_examples(Windows.create_sliding(events, 3, length=3, horizon=2, partial=True))
    assert sorted(expected[0] for _, expected in partial) == [1, 2, 3, 4, 5, 7, 8, 11]
    assert ([-1, 0, 1], [2, 3]) in partial


def test_sub_sessions_are_window_prefixes_of_two_inputs_or_more():
    events = EventSequences(create_numbered_sequences([6, 1]))
    full_windows = [([-1, -1, -1, 4], [5]), ([0, 1, 2, 3], [4])]
    assert sorted(list_examples(Windows.create_consecutive(events, 2, 4, 1, prefixes=False))) == full_windows
    assert sorted(list_examples(Windows.create_consecutive(events, 2, 4, 1, prefixes=True))) == sorted(
        [*full_windows, ([-1, 0, 1, 2], [3]), ([-1, -1, 0, 1], [2])]
    )
