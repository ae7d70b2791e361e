import uuid
from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from upath import UPath

from graft.trainer.data import Mixture, TokenizedSource
from graft.trainer.data.cache import TokenPart

LENGTHS = st.lists(st.integers(2, 30), min_size=1, max_size=8)


def numbered(lengths, first=0):
    """Documents in which no token comes twice."""
    return [list(range(start, end)) for start, end in pairwise(accumulate(lengths, initial=first))]


def stored(documents, weight=1.0, name="a", part=17, folder=None):
    """A source whose parts have no checksums."""
    folder = folder or UPath(f"memory://mixture/{uuid.uuid4().hex}")
    tokens = np.array([token + (i == 0) * 2**31 for document in documents for i, token in enumerate(document)], "<u4")
    starts = range(0, len(tokens), part)
    for start in starts:
        (folder / str(start)).write_bytes(tokens[start : start + part].tobytes())
    return TokenizedSource(
        name, weight, folder, tuple(TokenPart(str(start), "", False) for start in starts), (*starts, len(tokens))
    )


@given(LENGTHS, st.integers(1, 40), st.integers(0, 2**64))
def test_each_epoch_sees_every_target_once(lengths, length, seed):
    documents = numbered(lengths)
    mixture, total = Mixture([stored(documents)], length, seed), sum(lengths)
    following = {token: target for document in documents for token, target in pairwise([*document, -1])}
    for epochs in (1, 2):
        batch = mixture.batch(range(-(-epochs * total // length)))
        seen = Counter(zip(batch.tokens.flat, batch.targets.flat, strict=True))
        # The last sequence's spare room holds the start of the next epoch.
        assert seen == Counter((at % total, following[at % total]) for at in range(batch.tokens.size))


@given(LENGTHS, st.integers(1, 40), st.integers(0, 10**12))
def test_segments_and_positions_follow_the_documents(lengths, length, index):
    documents = numbered(lengths)
    batch = Mixture([stored(documents)], length, 0).batch([index, index + 1])
    assert all(array.shape == (2, length) and array.dtype == np.int32 for array in batch)
    firsts = {document[0] for document in documents}
    for tokens, _, segments, positions in zip(*batch, strict=True):
        expected = [(0, 0)]
        for token in tokens[1:]:
            segment, position = expected[-1]
            expected.append((segment + 1, 0) if token in firsts else (segment, position + 1))
        assert list(zip(segments, positions, strict=True)) == expected


@given(st.lists(st.integers(0, 99), max_size=6))
def test_a_sequence_is_the_same_whichever_sequences_are_read_with_it(indices):
    sources = [stored(numbered([9, 30, 4]), 2), stored(numbered([50], 100), 1)]
    together = Mixture(sources, 8, 3).batch(np.array(indices))
    assert together.tokens.shape == (len(indices), 8)
    for at, index in enumerate(indices):
        np.testing.assert_array_equal(np.array(Mixture(sources, 8, 3).batch([index]))[:, 0], np.array(together)[:, at])


def test_each_epoch_seed_and_source_has_its_own_order(tmp_path):
    source = stored(numbered([400]), folder=UPath(tmp_path))
    orders = [
        *Mixture([source, source], 8, 0).batch(range(200)).tokens[:, 0].reshape(2, 50, 2).swapaxes(1, 2).reshape(4, 50),
        Mixture([source], 8, 1).batch(range(50)).tokens[:, 0],
        range(0, 400, 8),
    ]
    assert all(sorted(order) == list(range(0, 400, 8)) for order in orders)
    assert len(set(map(tuple, orders))) == 6


def test_a_weight_is_a_share_of_the_tokens_even_for_a_source_shorter_than_a_sequence():
    mixture = Mixture([stored(numbered([100] * 4, 10), 0.75, "long"), stored(numbered([5]), 0.25, "short")], 16, 0)
    assert (mixture.batch(range(1001, 1025)).tokens < 10).mean() == 0.25
    assert mixture.epochs(100) == pytest.approx({"long": 75 * 16 / 400, "short": 25 * 16 / 5})


def test_a_hundred_billion_tokens_need_no_table(tmp_path):
    np.arange(10**6, dtype="<u4").tofile(tmp_path / "part")
    source = TokenizedSource(
        "huge", 1, UPath(tmp_path), (TokenPart("part", "", False),) * 10**5, tuple(range(0, 10**11 + 1, 10**6))
    )
    batch = Mixture([source], 4096, 0).batch([0, 10**7, 10**9])
    np.testing.assert_array_equal(batch.targets, (batch.tokens + 1) % 10**6)
