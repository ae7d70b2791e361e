"""Requests, texts and tasks on their way into sequences. No model runs."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import decoders, models

from graft.core.errors import InputError
from graft.models.card import Card, Score
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.evaluation import texts
from graft.trainer.evaluation.config import EvalConfig, ScoringSettings
from graft.trainer.evaluation.packing import Request, pack_requests
from graft.trainer.evaluation.task_files import Item, read_task
from graft.trainer.evaluation.tasks import ItemScore, TaskScore, encode_choices, pack_tasks
from graft.trainer.evaluation.texts import TextScore, first_bytes
from tests.trainer.evaluation.support import ITEMS, PAIRS, write_task

IDS = st.lists(st.integers(0, 2), min_size=1, max_size=6)
CONTEXTS = st.builds(lambda start, ids: start + ids, st.sampled_from([[], [1] * 20, [2] * 400]), IDS)
REQUESTS = st.lists(st.builds(Request, CONTEXTS, IDS), max_size=30)


@given(REQUESTS, st.booleans(), st.integers(1, 3))
def test_each_target_sees_exactly_the_tokens_before_it_in_its_request(requests, branches, shards):
    packed = pack_requests(requests, 0, branches)
    found = [[] for _ in requests]
    for (tokens, ends, positions, scored, sources, targets), owners in zip(
        zip(*packed.sequences, strict=True), packed.owners_RE, strict=True
    ):
        for source, target, owner in zip(sources[owners >= 0], targets[owners >= 0], owners[owners >= 0], strict=True):
            seen = np.flatnonzero(ends[: scored[source] + 1] > scored[source])
            assert positions[seen].tolist() == list(range(len(seen)))
            assert branches or len(set(ends[seen])) == 1
            found[owner].append([*tokens[seen].tolist(), target])
    for (context, continuation), own in zip(requests, found, strict=True):
        assert own == [context + continuation[: count + 1] for count in range(len(continuation))]

    results = ((batch.targets_BE, batch.targets_BE > 0) for batch in packed.batches(shards, 1024))
    sums, is_greedy = packed.log_probs(results)
    assert sums.tolist() == [sum(request.continuation) for request in requests]
    assert is_greedy.tolist() == [0 not in request.continuation for request in requests]


def test_a_context_and_the_examples_before_it_are_computed_once():
    examples = list(range(100, 300))
    requests = [Request([*examples, item, 7], [choice, 8, 9]) for item in range(10) for choice in range(4)]
    sequences = pack_requests(requests, 0, branches=True).sequences
    assert (sequences.positions_BS > 0).sum() + 1 == len(examples) + 10 * (2 + 4 * 2)


def letters(merges=(), adds_bos=False):
    vocabulary = ["<s>", " ", "a", "b", "c", *("".join(pair) for pair in merges)]
    backend = BackendTokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, list(merges)))
    backend.decoder = decoders.Fuse()
    return Tokenizer(backend, 0, 0, adds_bos, frozenset([0]))


@given(
    st.text("abc ", max_size=6),
    st.lists(st.text("abc ", min_size=1, max_size=3), min_size=2, max_size=3),
    st.booleans(),
)
def test_all_choices_are_scored_after_one_prefix_wherever_tokens_span_the_join(context, choices, adds_bos):
    tokenizer = letters([("a", "b"), (" ", "c"), ("ab", "c")], adds_bos)
    requests = encode_choices(tokenizer, Item(context, tuple(choices), 0), 100).requests
    for request, choice in zip(requests, choices, strict=True):
        assert request.context == requests[0].context and request.context and request.continuation
        assert [i for i in request.context + request.continuation if i] == tokenizer.encode([context + choice])[0]
        assert tokenizer.decode(request.continuation).endswith(choice)
        assert request.context[0] == 0 or not adds_bos


def test_the_bytes_of_a_token_that_spans_the_join_count_for_every_choice():
    encoded = encode_choices(letters([("a", "b")]), Item("ca", ("b", "c"), 0), 100)
    assert encoded.requests == [Request([4], [5]), Request([4], [2, 4])] and encoded.joined_bytes == 1


def test_a_long_context_loses_its_start_and_a_long_choice_is_refused():
    encoded = encode_choices(letters(), Item("aabc", ("b", "cc"), 0), 3)
    assert encoded.is_cut and encoded.requests == [Request([2, 3, 4], [3]), Request([3, 4], [4, 4])]
    with pytest.raises(InputError, match="line 3 has a choice of 4 tokens"):
        encode_choices(letters(), Item("a", ("b", "cccc"), 0, "line 3"), 3)


def test_no_item_is_its_own_example(tiny, monkeypatch):
    decoder, asked = open_decoder(open_model(tiny)), []
    monkeypatch.setattr(
        "graft.trainer.evaluation.tasks.encode_choices", lambda *args: asked.append(args[1]) or encode_choices(*args)
    )
    items = [Item(f"q{number}", (" no", f" a{number}"), 1) for number in range(6)]
    pack_tasks(decoder, {"t": items}, ScoringSettings(num_fewshot=2))
    for item, put in zip(items, asked, strict=True):
        *examples, own = put.context.split("\n\n")
        assert own == item.context and len(set(examples)) == 2
        assert all(example == f"q{example[1]} a{example[1]}" and own not in example for example in examples)
    with pytest.raises(InputError, match="too few"):
        pack_tasks(decoder, {"t": items}, ScoringSettings(num_fewshot=6))


def test_the_figures_of_a_task():
    items = [([-2, -3], [1, 3], 0), ([-2, -3], [1, 3], 1), ([-1, -9, -9, -9], [4, 4, 4, 4], 0)]
    figures = TaskScore([ItemScore(np.array(sums), np.array(sizes), answer) for sums, sizes, answer in items]).figures()
    expected = {"accuracy": 2 / 3, "standard_error": 1 / 3, "accuracy_by_bytes": 2 / 3, "items": 3, "chance": 5 / 12}
    assert figures == pytest.approx(expected | {"answer_bits_per_byte": 6 / np.log(2) / 8})


def test_the_error_of_a_difference_between_texts_is_that_of_resampling_their_documents():
    random = np.random.default_rng(0)
    sizes = random.integers(50, 500, 400)
    first = TextScore(sizes * random.normal(1, 0.3, 400), sizes, sizes)
    second = first._replace(nats=first.nats + sizes * random.normal(-0.1, 0.05, 400))
    draws = random.integers(0, 400, (2000, 400))
    resampled = (second.nats - first.nats)[draws].sum(axis=1) / sizes[draws].sum(axis=1) / np.log(2)
    expected = {"bits_per_byte": resampled.mean(), "standard_error": resampled.std()}
    assert second.difference(first) == pytest.approx(expected, rel=0.05)


@given(st.lists(st.text("a한\n", min_size=1, max_size=9), min_size=1, max_size=4), st.integers(1, 40))
def test_max_bytes_takes_the_start_of_a_text_and_no_more(documents, limit):
    taken, has_more = first_bytes(documents, limit)
    size, whole = len("".join(taken).encode()), "".join(documents)
    assert whole.startswith("".join(taken)) and taken[:-1] == documents[: len(taken) - 1]
    assert has_more == ("".join(taken) != whole) and 0 < size <= max(limit, 3) and (size > limit - 3 or not has_more)


def test_a_huge_document_is_tokenized_in_parts_and_all_of_it_is_scored(monkeypatch):
    monkeypatch.setattr(texts, "MAX_CHARACTERS", 20)
    document, longest, tokenizer = "abc cab " * 20 + "a" * 70, [], letters()
    monkeypatch.setattr(
        Tokenizer,
        "encode",
        lambda self, parts, f=Tokenizer.encode: longest.append(len("".join(parts))) or f(self, parts),
    )
    parts = list(texts.pack_documents(tokenizer, [document], 8))
    assert max(longest) < 40 and sum(part.bytes.sum() for part in parts) == len(document)
    assert sum((part.packed.owners_RE >= 0).sum() for part in parts) == len(document)


def test_a_task_as_windows_saves_it_is_the_same_task(tmp_path):
    lines = [json.dumps(item | {"id": 1}) for item in ITEMS + PAIRS]
    (tmp_path / "saved.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(lines).encode())
    (tmp_path / "array.json").write_text(json.dumps(ITEMS + PAIRS, indent=2), encoding="utf-8")
    files = [write_task(tmp_path / "clean.jsonl", ITEMS + PAIRS), tmp_path / "saved.jsonl", tmp_path / "array.json"]
    clean, *others = ([item[:3] for item in read_task(file)] for file in files)
    assert len(clean) == 8 and others == [clean, clean]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": 3}, "`answer` is 3, which is out of range for 3 choices"),
        ({"answer": -1}, "`answer` is -1, which is out of range"),
        ({"answer": True}, "`answer` is True, not a whole number"),
        ({"answer": 0.5}, "`answer` is 0.5, not a whole number"),
        ({"answer": "B"}, "`answer` is 'B', not a whole number"),
        ({"choices": ["one"]}, r"`choices` is \['one'\]"),
        ({"choices": "ab"}, "`choices` is 'ab'"),
        ({"choices": ["a", ""]}, "`choices` is"),
        ({"context": 5}, "`context` is 5, not text"),
        ({"context": None}, "has no `context`"),
    ],
)
def test_a_bad_item_is_named_by_its_line(tmp_path, change, cause):
    with pytest.raises(InputError, match=f"task.jsonl, line 2:? {cause}"):
        read_task(write_task(tmp_path / "task.jsonl", [ITEMS[0], ITEMS[1] | change]))


def test_an_answer_may_be_written_with_a_decimal_point(tmp_path):
    [item] = read_task(write_task(tmp_path / "task.jsonl", [ITEMS[0] | {"answer": 2.0}]))
    assert item.choices[item.answer] == " the weather"


def test_a_file_of_bad_items_gives_a_short_report(tmp_path):
    with pytest.raises(InputError, match=r"^10 problems"):
        read_task(write_task(tmp_path / "task.jsonl", [{"question": "?"}] * 1000))


def test_files_are_named_by_their_last_part_unless_that_repeats():
    config = EvalConfig(models="m", text=["ko/valid.txt", "fi/valid.txt", "en/news.txt"], tasks="a/topics.jsonl")
    assert list(config.text) == ["ko/valid.txt", "fi/valid.txt", "news.txt"]
    assert config.tasks == {"topics.jsonl": "a/topics.jsonl"}


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/home/me/kor/test/0.jsonl", "/home/me/fin/test/0.jsonl"], ["kor/test/0.jsonl", "fin/test/0.jsonl"]),
        (["a.txt", r"C:\me\old\a.txt", "a.txt", "news/"], ["a.txt", "old/a.txt", "news"]),
        (["https://me:secret@one.org/a.txt", "gs://two/a.txt"], ["***@one.org/a.txt", "two/a.txt"]),
        (["https://one.org/get?token=se/cret&raw=a.txt"], ["get?token=***&raw=a.txt"]),
    ],
)
def test_the_names_of_files_stay_apart_in_a_card_and_hold_no_more_of_a_path_than_that_needs(paths, names):
    config = EvalConfig(models="m", text=paths)
    card = Card().with_scores(Score(name=name, metric="bits_per_byte", value=1) for name in config.text)
    assert list(config.text) == [score.name for score in card.scores] == names
