"""Detection of events that a later file repeats."""

import pytest

from jaxrec.data.overlap import _find_excerpts
from jaxrec.data.ragged import Ragged


@pytest.mark.parametrize(
    ("known", "expected"), [([256, 0], False), ([256, 0, 1], True), ([1], True), ([], False)]
)
def test_excerpt_must_align_with_elements(known, expected):
    """The bytes of item 1 also occur across the boundary between items 256 and 0."""
    assert _find_excerpts(Ragged.from_rows([known]), Ragged.from_rows([[1]])).tolist() == [expected]
