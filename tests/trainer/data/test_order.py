from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from graft.trainer.data.order import Interleaving, shuffled

WEIGHTS = st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=8)


@given(st.integers(1, 300), st.text(max_size=5))
def test_a_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(i, count, key) for i in range(count)) == list(range(count))


def test_a_shuffle_looks_random():
    order = np.array([shuffled(i, 5000, "key") for i in range(5000)])
    assert abs(np.corrcoef(order, np.arange(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05
    orders = Counter(tuple(shuffled(i, 4, str(key)) for i in range(4)) for key in range(1200))
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > 0.001


def test_the_order_is_the_one_that_saved_runs_resume_in():
    assert [shuffled(i, 10, "0 0 0") for i in range(10)] == [7, 4, 8, 6, 9, 1, 2, 5, 3, 0]
    assert shuffled(123_456_789, 10**10, "7 1 2") == 6044897434
    assert [Interleaving([3, 1, 2]).pick(i)[0] for i in range(6)] == [0, 2, 0, 1, 0, 2]


@given(WEIGHTS, st.integers(0, 10**12))
def test_turns_follow_the_weights_and_are_numbered_without_gaps(weights, start):
    interleaving = Interleaving(weights)
    counts = interleaving.counts(start)
    for index in range(start, start + 40):
        taker, before = interleaving.pick(index)
        assert before == counts[taker]
        counts[taker] += 1
        exact = (index + 1) * np.array(weights) / sum(weights)
        assert np.abs(counts - exact).max() <= np.ceil(np.log2(len(weights))) / 2 + 0.01
    assert counts == interleaving.counts(start + 40)
