"""Checks a changed tokenizer, from the bytes that are about to be written."""

import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import models

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.tokenizer.reader import Tokenizer
from graft.tokenizer.base import Base, NewToken


class Verifier:
    """`kept` lists the old ids that are left, if some were pruned."""

    def __init__(self, name: str, base: Base, files: dict[str, bytes], kept: list[int] | None = None) -> None:
        self.name, self.base, self.prunes = name, base, kept is not None
        self.moved = {old: new for new, old in enumerate(kept or range(base.first_new_id))}
        self.definition = json.loads(files["tokenizer.json"])["model"]
        old, tokenizer = base.codec, BackendTokenizer.from_buffer(files["tokenizer.json"])
        tokenizer.no_truncation()
        tokenizer.no_padding()
        stops = frozenset(self.moved[index] for index in old.stop_ids if index in self.moved)
        bos = None if old.bos is None else self.moved[old.bos]
        self.codec = replace(old, backend=tokenizer, bos=bos, eos=self.moved[old.eos], stop_ids=stops)
        protos = [base.proto.SerializeToString(), files["tokenizer.model"]] if base.proto else []
        self.sentencepieces = [SentencePieceProcessor(model_proto=proto) for proto in protos]  # old and new

    def check_tokens(self, tokens: list[NewToken]) -> None:
        """Old tokens are at their ids, and the merges alone turn each new token's spelling into its id."""
        old, new = self.base.codec.backend, self.codec.backend
        vocabulary = new.get_vocab()
        for spelling, index in self.base.vocabulary.items():
            if vocabulary.get(spelling) != self.moved.get(index):
                raise self._failure(f"move the token {spelling!r} from id {index}")
        if new.encode("").ids != [self.moved.get(index) for index in old.encode("").ids]:
            raise self._failure("put other tokens around a text")
        merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in self.definition["merges"])
        bare = models.BPE(
            self.definition["vocab"], [(left, right) for left, right in merges]
        )  # ignore_merges would hide a fault
        added = {token.content: index for index, token in new.get_added_tokens_decoder().items()}
        for index, token in enumerate(tokens, start=len(self.moved)):
            spelling = token.spelling
            if ([added.get(spelling)] if token.special else [part.id for part in bare.tokenize(spelling)]) != [index]:
                raise self._failure(f"never produce its new token {spelling!r}")

    def check_text(self, texts: Iterable[str]) -> Json:
        """Each text decodes as before, in no more tokens. Returns tokens per kilobyte, before and after."""
        size = before = after = 0
        stream = iter(texts)
        while batch := list(islice(stream, 64)):
            for text, old, new in zip(batch, self.base.codec.encode(batch), self.codec.encode(batch), strict=True):
                self._compare(text, old, new)
                size, before, after = size + len(text.encode()), before + len(old), after + len(new)
        return {"before": 1000 * before / max(1, size), "after": 1000 * after / max(1, size)}

    def _compare(self, text: str, old: list[int], new: list[int]) -> None:
        if self.codec.decode(new) != self.base.codec.decode(old):
            raise self._failure(f"decode the text {text[:60]!r} differently")
        if len(new) > len(old) and not self.prunes:
            raise self._failure(f"take more tokens for the text {text[:60]!r}")
        if self.sentencepieces:
            old_pieces, new_pieces = (processor.encode(text) for processor in self.sentencepieces)
            if old_pieces == old and new_pieces != new:
                raise self._failure(f"cut the text {text[:60]!r} differently in tokenizer.model and tokenizer.json")

    def _failure(self, fault: str) -> InputError:
        return InputError(
            f"The expanded tokenizer of {self.name} would {fault}, so nothing was written.",
            "Use the base's tokenizer files as they were published. If they are, report this to graft.",
        )


def tokens_per_kilobyte(codec: Tokenizer, texts: Iterable[str]) -> float:
    counted = [(len(codec.encode([text])[0]), len(text.encode())) for text in texts]
    return 1000 * sum(tokens for tokens, _ in counted) / sum(size for _, size in counted)
