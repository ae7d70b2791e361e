"""A model's tokenizer, as training and evaluation use it."""

import json
from dataclasses import dataclass

from tokenizers import AddedToken
from tokenizers import Tokenizer as BackendTokenizer

from graft.core.errors import InputError
from graft.core.storage import is_file
from graft.models.folder import Model
from graft.models.small_files import read_small_file
from graft.models.tokenizer.roles import added_tokens, media_tokens, role_tokens, stop_ids


@dataclass(frozen=True)
class Tokenizer:
    backend: BackendTokenizer
    bos: int | None
    eos: int
    adds_bos: bool
    stop_ids: frozenset[int]

    @property
    def start(self) -> int:
        """The token that a document's first token is scored after."""
        return self.eos if self.bos is None else self.bos

    @property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self.backend.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The texts' own tokens. Text that spells a special token stays text."""
        self.backend.encode_special_tokens = True  # pickling drops it
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def documents(self, texts: list[str]) -> list[list[int]]:
        """As trained on: BOS if the tokenizer adds one, the text, then EOS."""
        return [[self.start] * self.adds_bos + ids + [self.eos] for ids in self.encode(texts)]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)


def read_tokenizer(model: Model) -> BackendTokenizer:
    """From tokenizer.json or else tokenizer.model, with the tokens that the folder's configs add."""
    path = model.file("tokenizer.json")
    if is_file(path):
        data = read_small_file(path)
        try:
            tokenizer = BackendTokenizer.from_str(data.decode())
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} is not a tokenizer: {error}.", "Download or copy it again.") from None
    elif is_file(model.file("tokenizer.model")):
        from graft.models.tokenizer.sentencepiece_file import convert

        tokenizer = convert(model)
    else:
        cause = f"{model.name} has no tokenizer.json or tokenizer.model."
        raise InputError(cause, "Copy in the tokenizer files of its base model.")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.add_tokens([token for token in _declared_tokens(model) if tokenizer.token_to_id(token.content) is None])
    return _without_rowless_media(tokenizer, model)


def _without_rowless_media(tokenizer: BackendTokenizer, model: Model) -> BackendTokenizer:
    """The model cannot read such a token, so text that spells it stays text."""
    ids = {text: index for text in media_tokens(model) if (index := tokenizer.token_to_id(text)) is not None}
    rows = model.stored_config.get("vocab_size") if ids else None
    if not (rowless := [text for text, index in ids.items() if isinstance(rows, int) and index >= rows]):
        return tokenizer
    definition = json.loads(tokenizer.to_str())
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["content"] not in rowless]
    return BackendTokenizer.from_str(json.dumps(definition))


def _declared_tokens(model: Model) -> list[AddedToken]:
    try:
        return [AddedToken(**entry) for _, entry in sorted(added_tokens(model).items())]
    except (AttributeError, TypeError, ValueError) as error:
        cause = f"{model.name} lists its added tokens wrongly: {error}."
        raise InputError(cause, "Download added_tokens.json and tokenizer_config.json again.") from None


def load_tokenizer(model: Model) -> Tokenizer:
    return codec_around(read_tokenizer(model), model)


def codec_around(tokenizer: BackendTokenizer, model: Model) -> Tokenizer:
    ids = {role: tokenizer.token_to_id(text) for role, text in role_tokens(model, tokenizer.id_to_token).items()}
    bos, eos = ids.get("bos"), ids.get("eos")
    if eos is None:
        raise InputError(f"{model.name} has no end-of-text token.", "Set eos_token in its tokenizer_config.json.")
    adds_bos = bos is not None and tokenizer.encode("").ids[:1] == [bos]
    return Tokenizer(tokenizer, bos, eos, adds_bos, frozenset([eos, *stop_ids(model)]))
