"""What headers, configs and the tokenizer tell: what a model is, and whether they agree with each other."""

from collections import Counter
from collections.abc import Callable, Iterator

from graft.core.storage import Json
from graft.export.diffusion import recognise
from graft.models import tensor_names
from graft.models.checks.findings import Finding
from graft.models.checks.scan import judged_weights
from graft.models.checks.special_tokens import SpecialTokens
from graft.models.folder import Model
from graft.models.tokenizer.roles import media_tokens
from graft.models.writing.side_files import is_falsely_tied


def own_config(model: Model) -> Json:
    return model.stored_config if model.owns_folder else {}


def token_rows(model: Model, is_kind: Callable[[str], bool] = tensor_names.is_embedding) -> int | None:
    """Of the embedding, or of the largest if there are several."""
    tensors = model.stored.tensors.values()
    return max((tensor.shape[0] for tensor in tensors if is_kind(tensor.name) and tensor.shape), default=None)


def describe(model: Model) -> Json:
    stored, config = model.stored, own_config(model)
    dtypes: Counter[str] = Counter()
    for tensor in stored.tensors.values():
        dtypes[tensor.dtype] += tensor.size
    family = recognise(stored.tensors)
    names = [*_architectures(config), config.get("_class_name"), config.get("model_type"), family and family.name]
    return {
        "architecture": next(map(str, filter(None, names)), None),
        "parameters": sum(
            t.size for t in judged_weights(model).tensors.values() if not tensor_names.is_recomputed(t.name)
        ),
        "tensors": len(stored.tensors),
        "dtypes": dict(dtypes.most_common()),
        "bytes": sum(tensor.nbytes for tensor in stored.tensors.values()),
        "shards": {file.name: file.size for file in stored.files},
        "vocabulary": {"rows": token_rows(model), "tokens": None},
    }


def row_findings(model: Model, special: SpecialTokens) -> Iterator[Finding]:
    if not (rows := special.rows):
        return
    config, head_rows = own_config(model), token_rows(model, tensor_names.is_head)
    stated = (inner if isinstance(inner := config.get("text_config"), dict) else config).get("vocab_size")
    if type(stated) is int and (stated != (head_rows or rows) or stated > rows):
        held = f"the embedding has {rows:,} rows" + (f" and the head {head_rows:,}" if head_rows else "")
        mend = "Use the config.json that was saved with these weights."
        yield Finding(model.name, "vocab-size", f"config.json has vocab_size {stated:,}, but {held}.", mend)
    tokens, placeholders = (special.tokenizer.tokens, media_tokens(model)) if special.tokenizer else ([], [])
    if beyond := [token for token in tokens[rows:] if token is not None and token not in placeholders]:
        cause = f"The tokenizer has ids beyond the embedding's {rows:,} rows: {len(beyond):,}, first {beyond[0]!r}."
        mend = "Use the tokenizer that was saved with these weights, or give the embedding rows for them."
        yield Finding(model.name, "token-ids", cause, mend)


def tie_findings(model: Model, quick: bool) -> Iterator[Finding]:
    config, head_rows = own_config(model), token_rows(model, tensor_names.is_head)
    shapes_tell = head_rows != token_rows(model)
    if (shapes_tell or not quick) and is_falsely_tied(config, model.stored):
        cause = "config.json ties the head to the embedding, but the stored head differs, so a loader may lose it."
        yield Finding(model.name, "tied", cause, "Set `tie_word_embeddings` to false, as `graft heal` does.")
    yield from headless_findings(model)


def headless_findings(model: Model) -> Iterator[Finding]:
    config, head_rows = own_config(model), token_rows(model, tensor_names.is_head)
    generates = any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in _architectures(config))
    has_head = head_rows or any("head" in name or "output_proj" in name for name in model.stored.tensors)
    if config.get("tie_word_embeddings") is False and generates and token_rows(model) and not has_head:
        cause = "config.json has `tie_word_embeddings: false`, but no head is stored, so a loader makes a random one."
        yield Finding(model.name, "tied", cause, "If the model was trained tied, set it to true.")


def _architectures(config: Json) -> list[object]:
    return names if isinstance(names := config.get("architectures"), list) else []
