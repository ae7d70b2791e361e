"""Tokens per kilobyte against the size of the vocabulary, and the parameters that each size costs."""

from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.new_rows import rows_for
from graft.tokenizer.base import Base
from graft.tokenizer.learn.budget import lengths
from graft.tokenizer.learn.choice import Choice
from graft.tokenizer.learn.words import Source, count_uses, read_text
from graft.tokenizer.tables import vocabulary_tensors

TEXTS = {"corpus": "corpus", "valid": "held-out text"}
_SIZES = (0, 100, 250, 500, 1000, 2000, 4000, 8000, 12_000, 16_000, 24_000, 32_000, 48_000, 64_000, 128_000)


def curve(model: Model, base: Base, choice: Choice, valid: Source | None, untie: bool) -> list[Json]:
    """Each point is what `add` would give by itself, with no listed words, special tokens or pruning."""
    rates = {"corpus": choice.rates}
    if valid:
        text = read_text(base, [valid])
        uses = count_uses(base, choice.considered, text.words)
        rates["valid"] = 1000 * lengths(base, choice.considered, uses) / text.size
    old_rows, row, most = model.raw_config["vocab_size"], _parameters_per_row(model, untie), len(choice.considered)
    return [
        {
            "added": added,
            "vocab_size": (rows := rows_for(base.first_new_id + added, old_rows)),
            "added_parameters": (rows - old_rows) * row,
            "tokens_per_kilobyte": {name: float(rate[added]) for name, rate in rates.items()},
            "chosen": added == choice.learned,
        }
        for added in sorted({choice.learned, most, *(size for size in _SIZES if size < most)})
    ]


def _parameters_per_row(model: Model, untie: bool) -> int:
    embedding, *others = (model.weights.tensors[name] for name in vocabulary_tensors(model))
    has_head = any(len(tensor.shape) > 1 for tensor in others) and not model.raw_config.get("tie_word_embeddings")
    return embedding.row_size * (2 if untie or has_head else 1) + sum(len(tensor.shape) == 1 for tensor in others)


def curve_table(curve: list[Json]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each size of vocabulary that an expansion measured."""
    texts = [f"tokens/kB of {TEXTS[name]}" for name in curve[0]["tokens_per_kilobyte"]]
    rows = [
        [f"{point[key]:,}" for key in ("added", "vocab_size", "added_parameters")]
        + [f"{rate:.0f}" for rate in point["tokens_per_kilobyte"].values()]
        for point in curve
    ]
    return ["new tokens", "vocab_size", "added parameters", *texts], rows
