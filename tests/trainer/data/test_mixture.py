import uuid
from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from upath import UPath

from graft.trainer.data import Mix, Mixture, TokenizedSource
from graft.trainer.data.tokens import TokenPart

LENGTHS = st.lists(st.integers(2, 30), min_size=1, max_size=8)


def numbered(lengths, first=0):
    """Documents in which no token comes twice."""
    return [list(range(start, end)) for start, end in pairwise(accumulate(lengths, initial=first))]


def stored(documents, part=17, folder=None, **keys):
    """A source whose parts have no checksums."""
    folder = folder or UPath(f"memory://mixture/{uuid.uuid4().hex}")
    tokens = np.array([token + (i == 0) * 2**31 for document in documents for i, token in enumerate(document)], "<u4")
    starts = range(0, len(tokens), part)
    for start in starts:
        (folder / str(start)).write_bytes(tokens[start : start + part].tobytes())
    parts = tuple(TokenPart(str(start), "", False) for start in starts)
    return TokenizedSource("a", folder, parts, (*starts, len(tokens)), (0,), (0, len(tokens)), **keys)


def mixed(sources, length, seed, weights=None):
    return Mixture(dict(enumerate(sources)), Mix(length, tuple(enumerate(weights or [1] * len(sources)))), seed)


@given(LENGTHS, st.integers(1, 40), st.integers(0, 2**64), st.integers(0, 8))
def test_each_epoch_sees_every_target_once(lengths, length, seed, rounds):
    documents = numbered(lengths)
    mixture, total = (
        mixed([stored(documents, round_ends=tuple(accumulate(lengths[:rounds])))], length, seed),
        sum(lengths),
    )
    following = {token: target for document in documents for token, target in pairwise([*document, -1])}
    for epochs in (1, 2):
        batch = mixture.batch(range(-(-epochs * total // length)))
        seen = Counter(zip(batch.tokens.flat, batch.targets.flat, strict=True))
        # The last sequence's spare room holds the start of the next epoch.
        assert seen == Counter((at % total, following[at % total]) for at in range(batch.tokens.size))


@given(LENGTHS, st.integers(1, 40), st.integers(0, 10**12))
def test_segments_and_positions_follow_the_documents(lengths, length, index):
    documents = numbered(lengths)
    batch = mixed([stored(documents)], length, 0).batch([index, index + 1])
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
    sources = [stored(numbered([9, 30, 4])), stored(numbered([50], 100))]
    together = mixed(sources, 8, 3, [2, 1]).batch(np.array(indices))
    assert together.tokens.shape == (len(indices), 8)
    for at, index in enumerate(indices):
        np.testing.assert_array_equal(
            np.array(mixed(sources, 8, 3, [2, 1]).batch([index]))[:, 0], np.array(together)[:, at]
        )


def test_each_epoch_seed_and_source_has_its_own_order(tmp_path):
    source = stored(numbered([400]), folder=UPath(tmp_path))
    orders = [
        *mixed([source, source], 8, 0).batch(range(200)).tokens[:, 0].reshape(2, 50, 2).swapaxes(1, 2).reshape(4, 50),
        mixed([source], 8, 1).batch(range(50)).tokens[:, 0],
        range(0, 400, 8),
    ]
    assert all(sorted(order) == list(range(0, 400, 8)) for order in orders)
    assert len(set(map(tuple, orders))) == 6


def test_a_weight_is_a_share_of_the_tokens_even_for_a_source_shorter_than_a_sequence():
    mixture = mixed([stored(numbered([100] * 4, 10)), stored(numbered([5]))], 16, 0, [0.75, 0.25])
    assert (mixture.batch(range(1001, 1025)).tokens < 10).mean() == 0.25
    assert mixture.mix.cursors_at(100) == {0: (75, 16), 1: (25, 16)}


def test_a_hundred_billion_tokens_need_no_table(tmp_path):
    np.arange(10**6, dtype="<u4").tofile(tmp_path / "part")
    parts, offsets = (TokenPart("part", "", False),) * 10**5, tuple(range(0, 10**11 + 1, 10**6))
    source = TokenizedSource("huge", UPath(tmp_path), parts, offsets, (0,), (0, 10**11))
    batch = mixed([source], 4096, 0).batch([0, 10**7, 10**9])
    np.testing.assert_array_equal(batch.targets, (batch.tokens + 1) % 10**6)


@given(st.lists(st.tuples(st.sampled_from([4, 7, 16]), st.integers(0, 3), st.integers(0, 12)), min_size=1, max_size=4))
def test_a_changed_mix_repeats_no_text_and_one_of_the_same_length_skips_none(changes):
    sources = {n: stored(numbered([2000], 2000 * n), round_ends=tuple(range(100, 2000, 100))) for n in range(2)}
    mix, first, read = Mix(), 0, []
    for length, weight, count in changes:
        mix = mix.changed(first, length, ((0, 1), (1, weight)) if weight else ((0, 1),), sources)
        read += Mixture(sources, mix, 0).batch(range(first, first + count)).tokens.tolist()
        first += count
    # Where the length changes, the sequences on either side of a round's end may overlap.
    seen = Counter(token for sequence in read for token in sequence)
    assert all(count == 1 or token % 100 >= 84 for token, count in seen.items())
    if len({length for length, _, _ in changes}) == 1:
        alone = mixed([sources[0]], mix.length, 0).batch(range(mix.cursors_at(first)[0].sequences))
        assert [sequence for sequence in read if sequence[0] < 2000] == alone.tokens.tolist()
