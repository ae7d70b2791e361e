"""A typed view of tokenizer.json."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from graft.core.storage import Json


@dataclass(frozen=True)
class TokenizerDefinition:
    """The content of a tokenizer.json, however old the library that wrote it."""

    values: Json

    @property
    def model(self) -> Json:
        """The settings of the BPE, Unigram or WordPiece model, such as `byte_fallback`."""
        return self.values["model"]

    @cached_property
    def vocab(self) -> dict[str, int]:
        """The model's tokens with their ids. Added tokens may be among them, or not."""
        vocab = self.model["vocab"]
        if isinstance(vocab, list):  # Unigram: pieces with their scores
            return {piece: index for index, (piece, _) in enumerate(vocab)}
        return vocab

    @property
    def is_bpe(self) -> bool:
        return "merges" in self.model

    @cached_property
    def merges(self) -> list[tuple[str, str]]:
        """The merges as pairs. Older files write each as one string."""
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in self.model.get("merges", ()))
        return [(left, right) for left, right in pairs]

    @cached_property
    def added_tokens(self) -> dict[str, Json]:
        """Each added token's entry, with its `id` and flags, by its text."""
        return {token["content"]: token for token in self.values.get("added_tokens") or ()}

    @cached_property
    def steps(self) -> list[Json]:
        """The normalizers and then the pre-tokenizers, in the order in which they run."""
        return [*flattened(self.values.get("normalizer")), *flattened(self.values.get("pre_tokenizer"))]

    @property
    def is_byte_level(self) -> bool:
        """Whether token strings write each byte as one character, as GPT-2's do."""
        return any(step["type"] == "ByteLevel" for step in self.steps)

    @property
    def marks_spaces(self) -> bool:
        """Whether token strings write a space as ▁, as SentencePiece's do."""
        return any("▁" in step.values() for step in self.steps)

    @property
    def marks_word_parts(self) -> bool:
        """Whether token strings mark the inside or the end of a word, as with ## or </w>."""
        return bool(self.model.get("continuing_subword_prefix") or self.model.get("end_of_word_suffix"))


def flattened(step: Json | None) -> Iterator[Json]:
    """Yields a normalizer, pre-tokenizer or post-processor, or each of those in a Sequence."""
    if step is None:
        return
    if step["type"] != "Sequence":
        yield step
        return
    for inner in step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or ():
        yield from flattened(inner)
