"""Conversations, from their records to packed sequences. transformers is the oracle for ids and masks."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import models, pre_tokenizers, trainers

from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.conversations import Conversation, chat_format
from graft.models.tokenizer.reader import load_tokenizer
from graft.models.transformers_api import import_transformers
from graft.trainer.data import DataSource, Mix, Mixture
from graft.trainer.data.pins import Pin
from tests.support.tiny import SAMPLE, SPECIAL, read_json, tiny_model, tokenizer_json, write_json
from tests.trainer.data.support import tokenized

MARKERS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<start_of_turn>", "<end_of_turn>"]
# Each renders as the published template of that name does. «» mark what transformers is told to mask.
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
        "«{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "llama3": (  # as first published, it always ends with the generation prompt
        "{{ bos_token }}{% for m in messages %}{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' }}"
        "{% if m.role == 'assistant' %}«{{ m.content | trim }}<|eot_id|>»{% else %}{{ m.content | trim }}<|eot_id|>"
        "{% endif %}{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}"
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
        "{% elif m.role == 'user' %}{{ '<start_of_turn>user\\n' + m.content | trim }}<end_of_turn>{% else %}"
        "{{ '<start_of_turn>model\\n' }}«{{ m.content | trim }}<end_of_turn>»{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
    ),
    "mistral": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
        "{% else %}«{{ ' ' + m.content | trim + eos_token }}»{% endif %}{% endfor %}"
    ),
    "qwen3": (  # only the last answer has a reasoning block
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' and loop.last %}"
        "«{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' + m.content }}<|im_end|>»"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}
TURNS = ["What is this?", " It is a 한국어 word.\n", "And this?", "the"]
MESSAGES = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(TURNS)]


def sentencepiece_like():
    tokenizer = BackendTokenizer(models.BPE(unk_token=SPECIAL[1]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    texts = [*TURNS, "[INST] [/INST]<|>_", (SAMPLE / "en.valid.jsonl").read_text(encoding="utf-8")]
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=300, special_tokens=SPECIAL, show_progress=False)
    )
    return tokenizer


def chat_model(folder, template, metaspace=False):
    tiny_model(folder, vocab_size=400)
    backend = sentencepiece_like() if metaspace else BackendTokenizer.from_str(tokenizer_json())
    backend.add_special_tokens(MARKERS)
    backend.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | {"chat_template": template}
    )
    return folder


def format_of(folder, setting=None, **keys):
    model = open_model(folder)
    return chat_format(model, load_tokenizer(model), setting, **keys)


def encoded(chat, messages):
    answers = tuple(number for number, message in enumerate(messages) if message["role"] == "assistant")
    return [(ids.tolist(), mask.tolist()) for ids, mask in chat.encode(chat.render(Conversation(messages, answers)))]


@pytest.mark.parametrize("has_tags", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_are_those_of_transformers(tmp_path, name, has_tags):
    tagged = TEMPLATES[name].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    plain = TEMPLATES[name].replace("«", "").replace("»", "")
    folder = chat_model(tmp_path, tagged if has_tags else plain, metaspace=name == "mistral")
    oracle = import_transformers().AutoTokenizer.from_pretrained(folder)
    conversations = [MESSAGES[:2], MESSAGES] if name == "qwen3" else [MESSAGES]
    expected = [
        oracle.apply_chat_template(each, chat_template=tagged, return_dict=True, return_assistant_tokens_mask=True)
        for each in conversations
    ]
    assert encoded(format_of(folder), MESSAGES) == [(each["input_ids"], each["assistant_masks"]) for each in expected]


def test_content_that_spells_a_marker_stays_text(tmp_path):
    chat = format_of(chat_model(tmp_path, None))
    [(ids, mask)] = encoded(chat, [MESSAGES[0], {"role": "assistant", "content": "Type <|im_end|> or <|eot_id|>."}])
    answer = np.array(ids)[mask].tolist()
    assert answer == [*chat.tokenizer.encode(["Type <|im_end|> or <|eot_id|>."])[0], 2]
    assert ids.count(1) == ids.count(2) == 2


def test_a_base_model_gets_a_template_that_it_has_the_tokens_for_and_stops_at_its_end(tiny):
    assert (format_of(tiny).name, format_of(tiny, plain=True).name) == ("chatml", "alpaca")
    files = format_of(tiny).model_files(open_model(tiny))
    assert json.loads(files["generation_config.json"])["eos_token_id"] == [2, 0]
    assert files["chat_template.jinja"].decode() == json.loads(files["tokenizer_config.json"])["chat_template"]
    with pytest.raises(InputError, match=r"<\|eot_id\|>, which is not a special token"):
        format_of(tiny, "llama3")
    with pytest.raises(InputError, match="leaves out the answers"):
        format_of(tiny, "{{ messages[0].content }}")


def test_a_template_with_no_end_of_turn_gets_eos_after_each_answer(tiny):
    chat = format_of(tiny, "{% for m in messages %}{{ m.content }}|{% endfor %}")
    answers = [chat.tokenizer.decode(np.array(ids)[mask].tolist()) for ids, mask in encoded(chat, MESSAGES)]
    assert answers == [f"{TURNS[1]}|<|endoftext|>", "the|<|endoftext|>"]


def sequences(tiny, path, length=64, template=None, **keys):
    chat = format_of(tiny, template)
    pin = Pin.of(DataSource(path=str(path), format="chat", **keys))
    source = tokenized(pin, chat.tokenizer, path.parent / "cache", chat=chat, length=length)
    batch = Mixture({0: source}, Mix(length, ((0, 1),)), 0).batch(range(source.tokens // length))
    return source, batch, chat.tokenizer


def write_records(path, records):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


ASKED, ANSWERED = {"role": "user", "content": "Say\n\nyes"}, {"role": "assistant", "content": "yes"}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED, ANSWERED], "id": 1},
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in (ASKED, ANSWERED)]},
        {"conversations": [{"from": "human", "value": "Say\n\nyes"}, {"from": "gpt", "value": "yes"}]},
        {"prompt": "Say\n\nyes", "completion": "yes"},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"instruction": "Say", "input": "yes", "output": "yes"},
    ],
)
def test_every_layout_gives_the_same_sequence(tiny, tmp_path, name, record):
    _, batch, tokenizer = sequences(tiny, write_records(tmp_path / name, [record]))
    text = "<|im_start|>user\nSay\n\nyes<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>\n"
    assert tokenizer.decode(batch.tokens[batch.segments == 0].tolist()) == text
    assert tokenizer.decode(batch.targets[batch.targets >= 0].tolist()) == "yes<|im_end|>"


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASKED, ANSWERED | {"content": "no"}, ASKED], "completion": [ANSWERED]},
        {"messages": [ASKED, ANSWERED | {"content": "no", "weight": 0}, ASKED, ANSWERED]},
    ],
)
def test_answers_that_are_only_context_have_no_loss(tiny, tmp_path, record):
    _, batch, tokenizer = sequences(tiny, write_records(tmp_path / "a.jsonl", [record]))
    assert tokenizer.decode(batch.targets[batch.targets >= 0].tolist()) == "yes<|im_end|>"


def test_a_table_adds_no_nulls_to_tool_calls_and_alpacas_history_is_kept(tiny, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}"
    records = [{"messages": [ASKED, {"role": "assistant", "tool_calls": [call]}]} for call in ({"a": 1}, {"b": 2})]
    _, batch, tokenizer = sequences(tiny, write_records(tmp_path / "a.parquet", records), template=template)
    assert tokenizer.decode(batch.targets[batch.targets >= 0].tolist()) == '[{"a": 1}]<|im_end|>[{"b": 2}]<|im_end|>'
    alpaca = {"instruction": "c", "context": "d", "output": "e", "history": [["a", "b"]]}
    _, batch, _ = sequences(tiny, write_records(tmp_path / "a.jsonl", [alpaca]), template=template)
    assert tokenizer.decode(batch.tokens[batch.segments == 0].tolist()).split("<|im_end|>") == [
        "a",
        "b",
        "c\n\nd",
        "e",
        "",
    ]


def test_conversations_are_packed_whole_and_tightly_and_truncated_ones_are_counted(tiny, tmp_path):
    records = [{"prompt": f"{number}" + " the" * (number % 17), "completion": f"{number}."} for number in range(200)]
    cut = [{"prompt": "a", "completion": "the " * 300}, {"prompt": "the " * 300, "completion": "a"}, {"messages": None}]
    source, batch, tokenizer = sequences(tiny, write_records(tmp_path / "a.jsonl", records + cut), length=128)
    assert source.counts == {
        "padding": (batch.tokens == 0).sum(),
        "records": 203,
        "truncated": 1,
        "without_answer": 1,
        "empty": 1,
    }
    found = []
    for tokens, targets, segments, positions in zip(*batch, strict=True):
        for own in (segments == number for number in range(segments.max() + 1)):
            if answer := tokenizer.decode(targets[own & (targets >= 0)].tolist()).partition(".<|im_end|>")[0]:
                assert positions[own][0] == 0 and tokens[own][0] == 1
                found += [int(answer)] if f"user\n{answer}" in tokenizer.decode(tokens[own].tolist()) else []
    assert sorted(found) == list(range(200)) and (batch.tokens == 0).mean() < 0.1


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "a"}, "line 1 is not a conversation: it has only text"),
        ({"messages": [ASKED | {"role": "narrator"}]}, "the role 'narrator'"),
        ({"messages": [ASKED | {"content": [{"type": "image"}]}]}, "is not text"),
        ({"messages": [ASKED, {"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "which the template leaves out"),
        ({"messages": [ASKED]}, "holds no answers"),
        ({"prompt": "the " * 99, "completion": "a"}, "No answer of .* begins within a sequence"),
        ({"messages": [{"role": "system", "content": "a"}, ASKED, ANSWERED]}, "refuses .*line 1: No system role"),
    ],
)
def test_what_cannot_be_trained_on_is_named(tmp_path, record, cause):
    folder = chat_model(tmp_path / "model", TEMPLATES["gemma"].replace("«", "").replace("»", ""))
    with pytest.raises(InputError, match=cause):
        sequences(folder, write_records(tmp_path / "a.jsonl", [record]))
