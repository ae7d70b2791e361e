"""Small tokenizers with the normalizers, splitters and settings of families whose own files are gated."""

import json
from random import Random

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from graft.core.corpus import read_corpus
from tests.support.tiny import SAMPLE, tiny_model, write_json
from tests.tokenizer.bases import sentencepiece_model, tokenizer_of, without_tokenizer

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _byte_level(folder, digits, special, rows, **model):
    """The special tokens follow the ordinary ones, outside the model's own vocabulary."""
    tokenizer = Tokenizer(models.BPE(**model))
    split = pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(read_corpus(SAMPLE / "en.train.jsonl"), trainer)
    tokenizer.add_special_tokens(special)
    without_tokenizer(folder, vocab_size=rows, bos_token_id=500, eos_token_id=501)
    added = {str(index): {"content": text, "special": True} for index, text in enumerate(special, start=500)}
    settings = {"bos_token": special[0], "eos_token": special[1], "added_tokens_decoder": added}
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "generation_config.json", {"bos_token_id": 500, "eos_token_id": [501, 502]})
    return tokenizer


def llama3_model(folder):
    special = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"]
    tokenizer = _byte_level(folder, r"\p{N}{1,3}", special, 503, ignore_merges=True)
    start = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 500)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), start])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content }}<|eot_id|>{% endfor %} the answer:"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def qwen_model(folder):
    tokenizer = _byte_level(folder, r"\p{N}", ["<|endoftext|>", "<|im_end|>", "<|im_start|>"], 1024)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    return folder


def llama2_model(folder):
    """Both files, as Llama 2 and SOLAR have."""
    tokenizer_of(sentencepiece_model(folder)).backend.save(str(folder / "tokenizer.json"))
    return folder


def gemma_model(folder):
    """No space before a text, and runs of spaces and line ends as pieces of their own."""
    defined = ["<start_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁"]
    return sentencepiece_model(folder, add_dummy_prefix=False, user_defined_symbols=defined, pad_id=3)


FAMILIES = {
    "gpt2": tiny_model,
    "llama3": llama3_model,
    "qwen": qwen_model,
    "llama2": llama2_model,
    "gemma": gemma_model,
}

# For each script: the letters that start a syllable, what may follow them, and what stands between words.
SCRIPTS = {
    "Japanese": ("日本語学校先生時間あいうえおかきくけこのはをにカタナコヒ", ["", "", "", "ー"], ""),
    "Thai": ("กขคงจชดตทนบปพมยรลวสห", ["", "า", "ี", "ุ", "ั้"], ""),
    "Devanagari": ("कखगचजतदनपबमयरलवसह", ["", "ा", "ि", "े", "्"], " "),
}


def made_up_text(script, words, seed):
    """One paragraph, from a fixed lexicon with Zipf's frequencies."""
    (letters, marks, space), random = SCRIPTS[script], Random(0)
    lexicon = ["".join(random.choice(letters) + random.choice(marks) for _ in range(2 + n % 3)) for n in range(100)]
    return space.join(Random(seed).choices(lexicon, [1 / rank for rank in range(1, 101)], k=words))


def write_documents(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts), encoding="utf-8")
    return path
