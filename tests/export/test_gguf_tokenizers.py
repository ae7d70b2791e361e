"""llama-tokenize on graft's GGUF files, against the tokenizers that they came from."""

import json
import random
import re

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from graft.core.corpus import read_corpus
from graft.models.lookup import open_model
from graft.models.tokenizer.conversion import read_proto
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.transformers_api import import_transformers
from tests.export.support import ENGLISH, KOREAN, edit, exported, gguf_keys, refusal
from tests.support import llama_cpp
from tests.support.families import tiny_family
from tests.support.tiny import SAMPLE, tiny_model, write_json
from tests.tokenizer.bases import expanded, mistral_model, sentencepiece_model, tekken_model, tokenizer_of
from tests.tokenizer.families import made_up_text

_PIECES = [
    " ",
    "  ",
    " " * 19,
    "\n",
    "\r\n\n",
    "\t",
    "1446",
    "7",
    "'s",
    "'LL",
    "...",
    "/",
    "ää",
    "😀",
    "한국어",
    "니다",
]
_PIECES += [" the", "The", "camelCase", "日本語", "ᚠ"]
TEXT = "\n".join([ENGLISH, KOREAN, *list(read_corpus(SAMPLE / "ko.train.jsonl"))[:8]])
TEXT += "".join(random.Random(0).choices(_PIECES, k=2000))

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
EXAONE4_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
)
WITH_MARKS = "\n".join(made_up_text(script, 300, seed=0) for script in ("Devanagari", "Thai"))


def same_ids(model, text=TEXT):
    """Exports the model, checks llama.cpp's ids, and returns them with the file."""
    exported(model, file := model.with_suffix(".gguf"))
    ids = llama_cpp.token_ids(file, text)
    assert ids == tokenizer_of(model).backend.encode(text).ids
    return ids, file


def with_tokenizer(folder, change):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def split_by(tokenizer, *patterns, behavior="isolated", invert=False):
    splits = [pre_tokenizers.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])


def like_llama3(tokenizer, ignore_merges=True):
    split_by(tokenizer, LLAMA3)
    tokenizer.model.ignore_merges = ignore_merges
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])


def like_qwen(tokenizer, pattern=None):
    split_by(tokenizer, pattern or LLAMA3.replace("{1,3}", ""))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<think>"])


def like_gpt_oss(tokenizer):
    split_by(tokenizer, O200K)
    tokenizer.model.ignore_merges = True


def like_command_r(tokenizer):
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])


def with_a_token_that_no_merge_makes(tokenizer):
    model = json.loads(tokenizer.to_str())["model"]
    tokenizer.model = models.BPE(model["vocab"], list(map(tuple, model["merges"][:-1])), ignore_merges=True)


# For each family: llama.cpp's name for its pre-tokenizer, and how to make it.
SPLITTERS = {
    "gpt2": ("gpt-2", lambda tokenizer: None),
    "llama3": ("llama-bpe", like_llama3),
    "llama3-resaved": ("smaug-bpe", lambda tokenizer: like_llama3(tokenizer, ignore_merges=False)),
    "olmo": ("smaug-bpe", lambda tokenizer: split_by(tokenizer, LLAMA3, behavior="removed", invert=True)),
    "qwen2": ("qwen2", like_qwen),
    "qwen3.5": ("qwen35", lambda tokenizer: like_qwen(tokenizer, QWEN3_5)),
    "gpt-oss": ("gpt-4o", like_gpt_oss),
    "phi-4-mini": ("gpt-4o", lambda tokenizer: split_by(tokenizer, O200K, behavior="removed", invert=True)),
    "command-r": ("smollm", like_command_r),
    "exaone4.5": ("exaone-moe", lambda tokenizer: split_by(tokenizer, EXAONE4_5)),
    "tiny-aya": ("tiny_aya", lambda tokenizer: split_by(tokenizer, r"\d{1,3}(?=(?:\d{3})*\b)", O200K)),
}


@pytest.mark.parametrize("family", SPLITTERS)
def test_an_expanded_byte_level_tokenizer_gives_the_same_ids(family, tmp_path, capsys):
    pre, change = SPLITTERS[family]
    text = TEXT if pre == "gpt-4o" else TEXT + WITH_MARKS
    if pre == "tiny_aya":  # llama.cpp differs on a number after several spaces, or right before a letter
        text = re.sub(r"\s*(\d+)", r" \1.", text)
    base = with_tokenizer(tiny_model(tmp_path / "base", vocab_size=400), change)
    (corpus := tmp_path / "corpus.txt").write_bytes(text.encode())  # so that each splitter has tokens that show it
    first = expanded(base, tmp_path / "expanded", corpus, add=400)["first_new_id"]
    ids, file = same_ids(tmp_path / "expanded", text + "<|im_start|>a<think>b<|im_end|>")
    assert gguf_keys(file)["tokenizer.ggml.pre"] == pre and sum(index >= first for index in ids) > 500
    assert ("combining marks" in capsys.readouterr().err) == (pre == "gpt-4o")


def test_a_tokenizer_that_normalizes_to_nfkc_is_warned_of(tiny, capsys):
    same_ids(with_tokenizer(tiny, lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.NFKC())), ENGLISH)
    assert "Give it text in NFKC" in capsys.readouterr().err


def gemma_as_published(folder, generation):
    """Gemma 2 has no piece for the tab's byte. Until Gemma 4, runs of spaces and line ends are added tokens."""
    runs = [character * length for character in "\n▁" for length in range(1, 8) if character * length != "▁"]
    model = sentencepiece_model(folder, add_dummy_prefix=False, user_defined_symbols=runs)
    pieces = read_proto(TokenizerFiles(open_model(model))).pieces
    scores = {"\t" if (piece.piece, generation) == ("<0x09>", 2) else piece.piece: piece.score for piece in pieces}
    vocab = {piece: index for index, piece in enumerate(scores)}
    merges = import_transformers().tokenization_utils_base.generate_merges(vocab, scores)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    if generation < 4:
        tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    (model / "tokenizer.model").unlink()
    tokenizer.save(str(model / "tokenizer.json"))
    return model


@pytest.mark.parametrize("generation", [2, 3, 4])
def test_expanded_gemma_gives_the_same_ids(generation, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_bytes((TEXT + WITH_MARKS).encode())
    base = gemma_as_published(tmp_path / "base", generation)
    first = expanded(base, tmp_path / "expanded", corpus, add=600)["first_new_id"]
    ids, _ = same_ids(tmp_path / "expanded", f"{TEXT}</s><s> {WITH_MARKS}")
    assert sum(index >= first for index in ids) > 500


def test_expanded_tekken_gives_the_same_ids(tmp_path):
    first = expanded(tekken_model(tmp_path / "base", 8192), tmp_path / "expanded")["first_new_id"]
    assert sum(index >= first for index in same_ids(tmp_path / "expanded")[0]) > 100


def test_expanded_mistral_v1_gives_the_same_ids_from_either_file(tmp_path):
    expanded(mistral_model(tmp_path / "base"), model := tmp_path / "expanded")
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(model / "tokenizer.model"))
    expected = pieces.encode(TEXT, add_bos=True)
    assert sum(index >= 32000 for index in expected) > 100
    for removed in ("tokenizer.json", "tokenizer.model"):
        (model / removed).rename(tmp_path / removed)
        exported(model, file := tmp_path / f"without-{removed}.gguf")
        assert llama_cpp.token_ids(file, TEXT) == expected
        (tmp_path / removed).rename(model / removed)


@pytest.mark.parametrize(("options", "settings"), [({"add_dummy_prefix": False}, {}), ({}, {"legacy": False})])
def test_sentencepiece_keeps_its_way_with_the_first_space(options, settings, tmp_path):
    model = sentencepiece_model(tmp_path / "model", rows=520, **options)
    write_json(model / "tokenizer_config.json", settings | {"add_eos_token": True})
    ids, file = same_ids(model)
    keys = gguf_keys(file)
    assert (ids[0], ids[-1]) == (1, 2) and keys["tokenizer.ggml.unknown_token_id"] == 0
    assert keys["tokenizer.ggml.tokens"][511:514] == [
        tokenizer_of(model).backend.id_to_token(511),
        "[PAD512]",
        "[PAD513]",
    ]
    assert keys["tokenizer.ggml.token_type"][:4] + keys["tokenizer.ggml.token_type"][511:] == [2, 3, 3, 6, 1, *[5] * 8]


def test_the_files_name_does_not_make_llama_cpp_take_it_for_phi_3(tiny, tmp_path):
    exported(tiny, file := tmp_path / "Phi3-like.gguf")
    assert llama_cpp.token_ids(file, "<|im_end|>\n a") == tokenizer_of(tiny).backend.encode("<|im_end|>\n a").ids


def test_phi_3_drops_the_whitespace_after_its_special_tokens_under_any_name(tmp_path):
    backend = tokenizer_of(sentencepiece_model(tmp_path / "pieces")).backend
    backend.add_special_tokens(["<|endoftext|>", AddedToken("<|user|>", rstrip=True, normalized=False)])
    model = tiny_family(tmp_path / "model", "phi3", vocab_size=514)
    backend.save(str(model / "tokenizer.json"))
    edit(model / "tokenizer_config.json", bos_token="<s>")
    same_ids(model, "<|user|>\nHello there")


def test_llama_cpp_gets_the_template_and_stops_where_the_model_does(tmp_path, capsys):
    ends = ["<end a>", "<end b>", "<end c>"]
    model = with_tokenizer(tiny_model(tmp_path / "model", vocab_size=400), lambda t: t.add_special_tokens(ends))
    edit(model / "generation_config.json", eos_token_id=[0, 2, 384, 385, 386])
    edit(model / "tokenizer_config.json", pad_token="<|im_start|>", chat_template="stale")
    (model / "chat_template.jinja").write_bytes("\ufeff{{ messages[0].content }}\r\n답:".encode())
    exported(model, file := tmp_path / "model.gguf")
    assert "in no chat template: <end c>" in capsys.readouterr().err
    keys = gguf_keys(file)
    assert keys["tokenizer.chat_template"] == "{{ messages[0].content }}\n답:"
    assert keys["tokenizer.ggml.padding_token_id"] == 1
    log = llama_cpp.llama("tokenize", "-m", file, "-p", "a").stderr
    stops = {int(line.split("=")[1].split()[0]) for line in log.splitlines() if "EOG token  " in line}
    assert stops == {0, 2, 384, 385}


def test_the_templates_end_of_turn_is_never_left_out(tmp_path):
    ends = ["<end a>", "<end b>", "<end c>"]
    model = with_tokenizer(tiny_model(tmp_path / "model", vocab_size=400), lambda t: t.add_special_tokens(ends))
    edit(model / "generation_config.json", eos_token_id=[0, 384, 385, 386])
    edit(model / "tokenizer_config.json", chat_template="{{ messages[0].content }}{{ '<end ' + 'c>' }}")
    exported(model, file := tmp_path / "model.gguf")
    assert gguf_keys(file)["tokenizer.ggml.eot_token_id"] == 386
    edit(model / "tokenizer_config.json", chat_template="".join(ends))
    assert "more stop tokens than GGUF has room for" in refusal(model, tmp_path / "other.gguf")


def test_the_markers_that_llama_cpps_chat_parser_reads_are_printed(tmp_path):
    markers = ["<|turn>", "<|channel>", "<tool_call|>", '<|"|>']
    model = with_tokenizer(tiny_model(tmp_path / "model", vocab_size=388), lambda t: t.add_special_tokens(markers))
    _, file = same_ids(model, "a".join(markers))
    assert gguf_keys(file)["tokenizer.ggml.token_type"][384:] == [TokenType.CONTROL, *[TokenType.USER_DEFINED] * 3]


def test_named_templates_are_all_kept(tiny, tmp_path):
    edit(
        tiny / "tokenizer_config.json", chat_template=[{"name": n, "template": n * 2} for n in ("default", "tool_use")]
    )
    exported(tiny, file := tmp_path / "model.gguf")
    templates = {key: text for key, text in gguf_keys(file).items() if "chat_template" in key}
    assert templates == {"tokenizer.chat_template": "default" * 2, "tokenizer.chat_template.tool_use": "tool_use" * 2}


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: split_by(tokenizer, LLAMA3.replace("{1,3}", "{1,4}")),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Metaspace(split=False)),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Lowercase()),
        with_a_token_that_no_merge_makes,
    ],
)
def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused(change, tiny, tmp_path):
    assert "a guess gives wrong ids" in refusal(with_tokenizer(tiny, change), tmp_path / "model.gguf")


def test_sentencepiece_that_normalizes_is_refused(tmp_path):
    model = sentencepiece_model(tmp_path / "model", normalization_rule_name="nmt_nfkc")
    assert "(Precompiled, Prepend, Replace, BPE)" in refusal(model, tmp_path / "model.gguf")


def test_ids_beyond_the_embeddings_are_refused(tiny, tmp_path):
    model = with_tokenizer(tiny, lambda tokenizer: tokenizer.add_tokens(["<new>"]))
    assert "first '<new>': the model has only 384 embeddings" in refusal(model, tmp_path / "model.gguf")
