"""Measures tokenizers for reports: tokens per kilobyte, what each vocabulary size costs, and where text is split."""

from collections.abc import Iterable

from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.reader import Tokenizer
from graft.tokenizer.init.embeddings import read_matrices, vocab_size_of
from graft.tokenizer.learn.base import BpeTokenizer
from graft.tokenizer.learn.choice import ChosenTokens, lengths
from graft.tokenizer.learn.words import CorpusFiles, count_corpus, count_uses
from graft.tokenizer.weights import padded_vocab_size

TEXTS = {"corpus": "corpus", "valid": "held-out text"}
_SIZES = (0, 100, 250, 500, 1000, 2000, 4000, 8000, 12_000, 16_000, 24_000, 32_000, 48_000, 64_000, 128_000)


def curve(model: Model, base: BpeTokenizer, choice: ChosenTokens, valid: CorpusFiles | None, untie: bool) -> list[Json]:
    """Tokens per kilobyte and added parameters for several sizes of vocabulary.

    Each point is what `add` would give by itself, with no listed words, special tokens or pruning.
    """
    rates = {"corpus": choice.rates}
    if valid:
        text = count_corpus(base, [valid])
        uses = count_uses(base, choice.considered, text.words)
        rates["valid"] = 1000 * lengths(base, choice.considered, uses) / text.size
    old_size, most = vocab_size_of(model), len(choice.considered)
    parameters_per_token = sum(matrix.values_per_token for matrix in read_matrices(model, untie).by_name.values())

    def point(added: int) -> Json:
        vocab_size = padded_vocab_size(base.first_new_id + added, old_size)
        return {
            "added": added,
            "vocab_size": vocab_size,
            "added_parameters": (vocab_size - old_size) * parameters_per_token,
            "tokens_per_kilobyte": {name: float(rate[added]) for name, rate in rates.items()},
            "chosen": added == choice.learned,
        }

    return [point(added) for added in sorted({choice.learned, most, *(size for size in _SIZES if size < most)})]


def curve_table(curve: list[Json]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each size of vocabulary that an expansion measured."""
    texts = [f"tokens/kB of {TEXTS[name]}" for name in curve[0]["tokens_per_kilobyte"]]
    rows = [
        [f"{point[key]:,}" for key in ("added", "vocab_size", "added_parameters")]
        + [f"{rate:.0f}" for rate in point["tokens_per_kilobyte"].values()]
        for point in curve
    ]
    return ["new tokens", "vocab_size", "added parameters", *texts], rows


def pieces(tokenizer: Tokenizer, text: str) -> list[tuple[str, int]]:
    """The text cut at token boundaries into whole characters, each piece with the number of tokens spent on it."""
    tokenizer.backend.encode_special_tokens = True
    ends: list[int] = []
    counts: list[int] = []
    for start, end in tokenizer.backend.encode(text, add_special_tokens=False).offsets:
        if ends and (start < ends[-1] or end == ends[-1] or ends[-1] == 0):  # no character ends before this token
            ends[-1], counts[-1] = max(end, ends[-1]), counts[-1] + 1
        else:
            ends.append(end)
            counts.append(1)
    if not counts:
        return [(text, 0)] if text else []
    cuts = [0, *ends[:-1], len(text)]
    return [(text[cuts[i] : cuts[i + 1]], count) for i, count in enumerate(counts)]


def tokens_per_kilobyte(tokenizer: Tokenizer, texts: Iterable[str]) -> float:
    """How many tokens the texts take for each 1,000 bytes of UTF-8."""
    counted = [(len(tokenizer.encode([text])[0]), len(text.encode())) for text in texts]
    return 1000 * sum(tokens for tokens, _ in counted) / sum(size for _, size in counted)
