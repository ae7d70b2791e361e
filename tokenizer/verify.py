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
from graft.models.tokenizer.definition import TokenizerDefinition
from graft.models.tokenizer.files import SENTENCEPIECE_MODEL, TOKENIZER_JSON
from graft.tokenizer.learn.base import BpeTokenizer, NewToken


class Verifier:
    """Compares new tokenizer files with the base. `kept` lists the old ids that are left, if some were pruned."""

    def __init__(self, name: str, base: BpeTokenizer, files: dict[str, bytes], kept: list[int] | None = None) -> None:
        self.name, self.base, self.prunes = name, base, kept is not None
        self.new_ids = {old: new for new, old in enumerate(kept or range(base.first_new_id))}
        self.definition = TokenizerDefinition(json.loads(files[TOKENIZER_JSON]))
        old, backend = base.tokenizer, BackendTokenizer.from_buffer(files[TOKENIZER_JSON])
        backend.no_truncation()
        backend.no_padding()
        stops = frozenset(self.new_ids[index] for index in old.stop_ids if index in self.new_ids)
        bos = None if old.bos is None else self.new_ids[old.bos]
        self.tokenizer = replace(old, backend=backend, bos=bos, eos=self.new_ids[old.eos], stop_ids=stops)
        protos = [base.proto.SerializeToString(), files[SENTENCEPIECE_MODEL]] if base.proto else []
        self.sentencepieces = [SentencePieceProcessor(model_proto=proto) for proto in protos]  # old and new

    def check_tokens(self, tokens: list[NewToken]) -> None:
        """Checks that old tokens are at their ids, and that the merges alone turn each new token into its id."""
        old, new = self.base.tokenizer, self.tokenizer.backend
        vocabulary = new.get_vocab()
        for string, index in self.base.vocabulary.items():
            if vocabulary.get(string) != self.new_ids.get(index):
                raise self._failure(f"move the token {string!r} from id {index}")
        if new.encode("").ids != [self.new_ids.get(index) for index in old.framing]:
            raise self._failure("put other tokens around a text")
        # Without `ignore_merges`, which would hide a token that no merge makes.
        bpe = models.BPE(self.definition.vocab, self.definition.merges)
        added = {token.content: index for index, token in new.get_added_tokens_decoder().items()}
        for index, token in enumerate(tokens, start=len(self.new_ids)):
            produced = [added.get(token.string)] if token.special else [part.id for part in bpe.tokenize(token.string)]
            if produced != [index]:
                raise self._failure(f"never produce its new token {token.string!r}")

    def check_text(self, texts: Iterable[str]) -> Json:
        """Checks that each text decodes as before, in no more tokens. Returns tokens per kilobyte, before and after."""
        size = before = after = 0
        stream = iter(texts)
        while batch := list(islice(stream, 64)):
            for text, old, new in zip(
                batch, self.base.tokenizer.encode(batch), self.tokenizer.encode(batch), strict=True
            ):
                self._compare(text, old, new)
                size, before, after = size + len(text.encode()), before + len(old), after + len(new)
        return {"before": 1000 * before / max(1, size), "after": 1000 * after / max(1, size)}

    def _compare(self, text: str, old: list[int], new: list[int]) -> None:
        if self.tokenizer.decode(new) != self.base.tokenizer.decode(old):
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
