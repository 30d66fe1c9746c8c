import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from feeds.columns.base import Permutation
from feeds.columns.text import Text

lengths = st.lists(st.lists(st.sampled_from([0, 3, 12, 13, 5000]), max_size=6), min_size=1)


@given(lengths, st.sampled_from([pa.large_string(), pa.large_binary()]), st.booleans())
def test_texts_of_any_length_are_joined_and_reordered(lengths, kind, has_null):
    lists = [
        [f"{p}é{n}".ljust(5000)[:size] for n, size in enumerate(own)]
        for p, own in enumerate(lengths)
    ]
    lists[0] += [None] * has_null
    parts = [Text(pa.array(["cut off" * 9, *own, "too"], kind)[1:-1]) for own in lists]
    texts = [text for part in parts for text in part.values.to_pylist()]
    order = Permutation(np.random.default_rng(0).permutation(len(texts)))
    found = Text.permute(parts, order).values
    found.validate(full=True)
    assert found.type == kind
    assert found.to_pylist() == [texts[n] for n in order.sources]
