"""The default methods of `ItemScorer`."""

import numpy as np

from jaxrec.data.columns import MISSING_TIME, EventColumns
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.models.protocols import ItemScorer


class EchoScorer(ItemScorer):
    """Encodes a query as its own items and per-event columns."""

    window = 3

    def encode(self, params, queries, devices):
        return {"items": queries.histories.flatten(), **queries.columns}

    def score(self, params, encoded):
        raise NotImplementedError


def test_incremental_decoding_passes_every_per_event_column():
    histories = Ragged.from_rows([np.int32([9]), np.int32([5, 6])])[1:]
    columns = EventColumns(values=np.float32([1, 2, 3]), times=np.int64([10, 20, 30]))
    query = Queries(np.int32([0]), histories, columns, request_times=np.int64([45]))
    decoder = EchoScorer().decode_incrementally({}, query, None)
    encodings = [decoder.send(item) for item in (None, np.int32([[7]]), np.int32([[8]]))]
    assert [{name: column.tolist() for name, column in x.items()} for x in encodings] == [
        {"items": [5, 6], "values": [2, 3], "times": [20, 30]},
        {"items": [5, 6, 7], "values": [2, 3, 3], "times": [20, 30, 45]},
        {"items": [6, 7, 8], "values": [3, 3, 3], "times": [30, 45, MISSING_TIME]},
    ]
