"""`graft chat`, and the generation behind it."""

import json
import unicodedata

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

from graft.cli import build_app
from graft.commands.chat import ChatConfig, open_chat
from graft.commands.eval import EvalConfig, evaluate
from graft.core.errors import InputError
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from graft.trainer.evaluation import generation
from graft.trainer.evaluation.config import DeviceSettings
from graft.trainer.evaluation.generation import Generator, generate
from graft.trainer.evaluation.runner import Runner
from graft.trainer.evaluation.sampling import Prompt
from graft.trainer.layerwise import LayerwiseModel
from tests.support.command import graft
from tests.support.tiny import load_tensors, tiny_model
from tests.support.training import decoder_logits, load_decoder, single_documents
from tests.trainer.evaluation.support import chat_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat") / "model")


def answers(model, *prompts, **settings):
    with open_chat(ChatConfig(model=model, **{"max_new_tokens": 6, "precision": "float32"} | settings)) as chat:
        return ["".join(chat.reply(prompt)) for prompt in prompts]


def scripted(monkeypatch, ids):
    """Makes any model say these tokens, over and over. Returns the texts that it is asked to continue."""
    asked = []

    def next_logits(self, texts):
        asked.append(texts[0])
        return np.eye(384)[[ids[(len(asked) - 1) % len(ids)]]]

    monkeypatch.setattr(Generator, "next_logits", next_logits)
    return asked


def test_batches_with_a_growing_cache_decode_as_the_whole_decoder_does(model, monkeypatch):
    for name, value in {"MIN_CACHE_LENGTH": 64, "PROMPT_TOKENS": 64, "MAX_BATCH": 2}.items():
        monkeypatch.setattr(generation, name, value)
    decoder, params = load_decoder(model)
    ids = np.random.default_rng(0).integers(3, 384, 62).tolist()
    prompts = [Prompt(ids[:40], 2), Prompt(ids, 6), Prompt(ids[:1], 5), Prompt(ids[30:], 4)]
    found = generate(LayerwiseModel(decoder, "float32", keep_weights=True), prompts)
    texts = [prompt.ids + answer for prompt, answer in zip(prompts, found, strict=True)]
    padded = single_documents([text + [0] * (68 - len(text)) for text in texts])
    for prompt, answer, logits in zip(
        prompts, found, decoder_logits(decoder.architecture, params, padded), strict=True
    ):
        assert logits[len(prompt.ids) - 1 :][: prompt.max_new_tokens].argmax(-1).tolist() == answer


def test_weights_that_fit_only_in_bfloat16_stay_so_and_give_float32s_logits(tmp_path):
    folder = tiny_model(tmp_path, dtype=ml_dtypes.bfloat16)
    decoder, params = load_decoder(folder)
    ids, size = list(range(3, 12)), sum(values.nbytes for values in load_tensors(folder).values())
    with Runner(str(folder), DeviceSettings(precision="float32", memory=size)).loaded() as loaded:
        [found] = Generator(loaded, 1).next_logits({0: ids})
    assert loaded.keeps_weights
    np.testing.assert_allclose(
        found, decoder_logits(decoder.architecture, params, single_documents([ids]))[0, -1], atol=5e-5
    )


def test_a_later_turn_reads_only_what_is_new_and_gives_what_a_fresh_start_gives(model, monkeypatch):
    starts, run = [], LayerwiseModel.run_cached_layers
    monkeypatch.setattr(
        LayerwiseModel, "run_cached_layers", lambda *args: starts.append(int(args[2][0].starts_B[0])) or run(*args)
    )
    config = ChatConfig(model=model, max_new_tokens=6, precision="float32", system="Be brief.")
    with open_chat(config) as chat:
        "".join(chat.reply("Hello"))
        history, second = list(chat.messages), "".join(chat.reply("And then?"))
    assert [message["role"] for message in history] == ["user", "assistant"] and starts.count(0) == 1
    with open_chat(config) as fresh:
        fresh.messages = history
        assert "".join(fresh.reply("And then?")) == second


def test_the_models_own_settings_decide_whether_it_samples(model, tmp_path):
    warm = chat_model(tmp_path / "warm", generation={"do_sample": True, "temperature": 2.0})
    greedy = answers(model, "Hello", seed=1)
    assert greedy == answers(model, "Hello", seed=2) == answers(warm, "Hello", temperature=0)
    assert greedy == answers(warm, "Hello", top_k=1)
    assert answers(warm, "Hello", seed=1) == answers(model, "Hello", seed=1, temperature=2) != greedy
    assert answers(warm, "Hello", seed=1) != answers(warm, "Hello", seed=2)


def test_a_bad_sampling_setting_of_the_model_is_named(tmp_path):
    with pytest.raises(InputError, match=r"generation_config.json: `top_p` cannot be 7"):
        answers(chat_model(tmp_path, generation={"do_sample": True, "top_p": 7}), "Hello")


def test_pieces_are_whole_characters_and_the_stop_token_ends_them(model, monkeypatch):
    tokenizer = open_decoder(open_model(model)).tokenizer
    scripted(monkeypatch, [*tokenizer.encode(["한글 x"])[0], tokenizer.eos])
    with open_chat(ChatConfig(model=model)) as chat:
        pieces = list(chat.reply("Hello"))
    assert pieces[:2] == ["한", "글"] and "".join(pieces) == "한글 x" and chat.stopped


def test_raw_and_a_model_without_a_template_continue_the_text_alone(model, tmp_path, monkeypatch):
    tokenizer, asked = open_decoder(open_model(model)).tokenizer, scripted(monkeypatch, [0])
    answers(model, "Hello", "Again", raw=True)
    answers(tiny_model(tmp_path), "Hello")
    answers(model, "Hello")
    templated = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert [tokenizer.decode(ids) for ids in asked] == ["Hello", "Again", "Hello", templated] and asked[3][0] == 1
    with pytest.raises(InputError, match="system message needs a chat template"):
        answers(model, "Hello", raw=True, system="Be brief.")


@pytest.mark.parametrize("for_system", ["{{ raise_exception('System role not supported') }}", ""])
def test_a_system_message_that_the_template_refuses_or_drops_is_refused(tmp_path, for_system):
    turn = "{% if each.role == 'system' %}" + for_system + "{% else %}{{ each.content }}{% endif %}"
    template = "{% for each in messages %}" + turn + "{% endfor %}"
    (tiny_model(tmp_path) / "chat_template.jinja").write_text(template, encoding="utf-8")
    with pytest.raises(InputError, match="takes no system message"):
        answers(tmp_path, "Hello", system="Answer in Korean.")


def test_messages_are_composed_as_in_training_and_another_encoding_is_refused(model, monkeypatch):
    asked, decomposed = scripted(monkeypatch, [0]), unicodedata.normalize("NFD", "한글")
    answers(model, decomposed, system=decomposed)
    evaluate(EvalConfig(models=model, prompt=decomposed))
    assert [open_decoder(open_model(model)).tokenizer.decode(ids).count("한글") for ids in asked] == [2, 1]
    latin = b"caf\xe9".decode(errors="surrogateescape")
    for ask in (
        lambda: answers(model, latin),
        lambda: answers(model, "Hello", system=latin),
        lambda: evaluate(EvalConfig(models=model, prompt=latin)),
    ):
        with pytest.raises(InputError, match="is not UTF-8"):
            ask()


def test_a_long_conversation_forgets_its_oldest_turns_and_a_long_prompt_is_refused(model, monkeypatch):
    asked = scripted(monkeypatch, [70, 0])
    answers(model, *(f"{letter * 60}" for letter in "QXZJ"))
    last = open_decoder(open_model(model)).tokenizer.decode(asked[-1])
    assert max(map(len, asked)) <= 256 and "Q" not in last and "Z" in last and "J" in last
    with pytest.raises(InputError, match="has 256 positions"):
        answers(model, "Q" * 300)


def test_the_command_answers_each_line_and_clear_starts_again(model):
    flags = ["--max-new-tokens", 6, "--set", "precision=float32", "--json"]
    done = graft("chat", model, *flags, input="Hello\r\nAnd then?\n\n/clear\nHello\n/exit\nUnread\n")
    first, second = answers(model, "Hello", "And then?")
    assert [json.loads(line)["answer"] for line in done.stdout.splitlines()] == [first, second, first]


def test_a_model_cannot_command_the_terminal(model, monkeypatch):
    scripted(monkeypatch, [*open_decoder(open_model(model)).tokenizer.encode(["a\x1b[2J\nb"])[0], 0])
    result = CliRunner().invoke(build_app(), ["chat", str(model), "--prompt", "Hello"], catch_exceptions=False)
    assert result.stdout == "a[2J\nb\n"
