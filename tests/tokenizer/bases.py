"""Base models around real and library-trained tokenizers, with weights as small as they can be."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from graft.commands.expand import ExpandConfig, expand
from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.files import TOKENIZER_FILES
from graft.models.tokenizer.reader import load_tokenizer
from tests.support.outside import ORACLES, SMOL_INSTRUCT, cached_model, missing
from tests.support.tiny import SAMPLE, tiny_model, write_json

KOREAN = SAMPLE / "ko.train.jsonl"
NARROW = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2, "num_hidden_layers": 1}

_FRAGMENTS = [
    "니다",
    "한국어",
    " 그리고",
    "ää",
    "これは日本語",
    "ภาษาไทย",
    " किताब",
    " the",
    "  ",
    " " * 16,
    "\n",
    "12",
    "▁",
    "<0x41>",
    "</s>",
    "<|im_end|>",
]
any_text = st.lists(st.text(max_size=6) | st.sampled_from(_FRAGMENTS), max_size=10).map("".join)


def expanded(model, out, corpus=KOREAN, add=200, **settings):
    return expand(
        ExpandConfig(
            model=str(model),
            corpus=corpus if isinstance(corpus, list) else str(corpus),
            add=add,
            **{"init": "mean"} | settings,
        ),
        out,
    )


def tokenizer_of(folder):
    return load_tokenizer(open_model(folder))


def without_tokenizer(folder, **config):
    tiny_model(folder, **config)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    return folder


def sentencepiece_model(folder, rows=512, **options):
    """A folder whose only tokenizer file is a tokenizer.model trained on the English sample, as Llama's was."""
    llama = {"model_type": "bpe", "byte_fallback": True, "split_digits": True, "character_coverage": 1.0}
    llama |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=read_corpus(SAMPLE / "en.train.jsonl"),
        model_writer=proto,
        vocab_size=512,
        minloglevel=2,
        num_threads=1,
        **llama | options,
    )
    without_tokenizer(folder, vocab_size=rows, bos_token_id=1, eos_token_id=2)
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    return folder


def with_only_vocab_and_merges(folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    return folder


def smol_model(folder):
    tiny_model(folder, vocab_size=49152, tie_word_embeddings=True, **NARROW)
    for file in cached_model(SMOL_INSTRUCT).iterdir():
        if file.name in TOKENIZER_FILES:
            shutil.copyfile(file, folder / file.name)
    return folder


def mistral_file(name):
    found = next(ORACLES.glob(f"lib/*/site-packages/mistral_common/data/{name}"), None)
    return found or missing("mistral-common in the oracle environment")


def mistral_model(folder):
    without_tokenizer(folder, vocab_size=32000, model_type="mistral", bos_token_id=1, eos_token_id=2, **NARROW)
    (folder / "tokenizer.model").write_bytes(mistral_file("tokenizer.model.v1").read_bytes())
    return folder


def tekken_model(folder, size=32768):
    """Tekken as the Hub has it: 1,000 special ids, then the ranks, with a merge for every split of a token.

    Its first ranks are a tokenizer in their own right, and load four times as fast as all 131,072.
    """
    tekken = json.loads(mistral_file("tekken_240718.json").read_bytes())
    reserved = tekken["config"]["default_num_special_tokens"]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = {byte: 256 + i for i, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    special = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{i}>" for i in range(3, reserved))]
    raw = (base64.b64decode(entry["token_bytes"]) for entry in tekken["vocab"][: size - reserved])
    tokens = [token.decode("latin-1").translate(alphabet) for token in raw]
    ids = {token: index for index, token in enumerate(special + tokens)}
    merges = [(t[:cut], t[cut:]) for t in tokens for cut in range(1, len(t)) if t[:cut] in ids and t[cut:] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(tekken["config"]["pattern"]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    without_tokenizer(folder, vocab_size=size, model_type="mistral", bos_token_id=1, eos_token_id=2, **NARROW)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    return folder


def unreachable(folder, ids):
    """The tokens among `ids` that the merges alone do not make from their own string."""
    settings = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in settings["merges"]]
    bare = models.BPE(settings["vocab"], merges)
    return [index for index in ids if [token.id for token in bare.tokenize(bare.id_to_token(index))] != [index]]


def refusal(*arguments, **settings):
    """The message with which an expansion is refused. It must leave no output behind."""
    with pytest.raises(InputError) as raised:
        expanded(*arguments, **settings)
    assert not arguments[1].exists()
    return str(raised.value)
