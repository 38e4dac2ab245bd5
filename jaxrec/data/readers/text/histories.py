"""Files with one history per line."""

from array import array
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count

import numpy as np

from jaxrec.data.array_utils import compute_offsets
from jaxrec.data.interactions import Interactions
from jaxrec.data.ragged import Ragged
from jaxrec.data.readers.files import InputFile
from jaxrec.data.readers.options import ReadOptions
from jaxrec.data.readers.text.dialect import Dialect
from jaxrec.data.readers.text.rows import strip_padding
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError


def read_history_lines(file: InputFile, dialect: Dialect, options: ReadOptions) -> Interactions:
    """Reads the "sequences" or "item-lines" format. In the latter, a user's id is the line number."""
    if options.explicit_columns or options.context:
        raise InputError(
            f"The {dialect.format} format has one history per line, and no columns to select by name or as "
            "`context=`. For a table, pass `format='table'`."
        )
    has_ids = dialect.format == "sequences"
    item_codes: dict[str, int] = defaultdict(count().__next__)
    lengths: dict[str, int] = {}
    events, skipped = array("i"), Counter[str]()
    for line_number, row in file.parse_rows(dialect):
        if "" in row and "" in (row := strip_padding(row)):
            if options.is_query_file:
                raise InputError(f"Line {line_number}, column {row.index('') + 1}: the id is empty.")
            if has_ids and not row[0]:
                skipped["missing_user"] += 1
                continue
            skipped["missing_item"] += row.count("")
            row = list(filter(None, row))
        user, history = (row[0], row[1:]) if has_ids else (str(line_number), row)
        if user in lengths:
            raise InputError(
                f"Line {line_number} begins with the id {user!r}, as an earlier one does. Pass "
                "`format='table'` if each line is an event, or `format='item-lines'` if lines have no id."
            )
        if history or options.is_query_file:
            lengths[user] = len(history)
            events.extend(map(item_codes.__getitem__, history))
        else:
            skipped["missing_item"] += 1

    items, item_indices = Vocabulary.from_ids(item_codes).sort_and_reindex(np.array(events, np.int32))
    histories = Ragged.from_lengths(item_indices, np.fromiter(lengths.values(), np.int64))
    users, user_indices = Vocabulary.from_ids(lengths), histories.compute_row_ids()
    order = options.order or ("file" if options.is_query_file else None)
    order = order or ("none" if are_sorted_by_id(histories, items) else "file")
    if order == "none":
        users, user_indices = users.sort_and_reindex(user_indices)
    data = Interactions.from_indices(users, items, user_indices, item_indices, order)
    if options.is_query_file:  # An empty history keeps its position.
        data = replace(data, users=users, offsets=compute_offsets(histories.lengths))
    return replace(data, named=has_ids, source=dialect.to_metadata() | {"skipped": dict(skipped)})


def are_sorted_by_id(histories: Ragged, items: Vocabulary) -> bool:
    """Returns whether 90% of the histories ascend by id, as numbers or as text, and so are unordered sets."""
    if not len(histories) or histories.lengths.max() < 2:
        return False
    histories = histories[histories.lengths >= min(3, histories.lengths.max())]
    events, row_ids = histories.flatten(), histories.compute_row_ids()
    for ranks in (events, np.argsort(np.argsort(items.ids))[events]):
        is_descent = (np.diff(ranks) <= 0) & (np.diff(row_ids) == 0)
        if np.mean(np.bincount(row_ids[1:][is_descent], minlength=len(histories)) == 0) >= 0.9:
            return True
    return False
