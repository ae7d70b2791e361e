"""Checks that a model's tensor shapes, config and tokenizer agree. Only a tied head needs its values read."""

from collections.abc import Callable, Iterator

from graft.models import tensor_names
from graft.models.checks import Finding
from graft.models.folder import Model
from graft.models.tokenizer.files import TokenizerFiles, Tokens
from graft.models.tying import is_falsely_tied, may_be_tied
from graft.models.writing.plan import own_config


def embedding_count(model: Model, is_kind: Callable[[str], bool] = tensor_names.is_embedding) -> int | None:
    """Returns how many tokens the embedding has room for. Of several embeddings, the largest counts."""
    tensors = model.stored.tensors.values()
    return max((tensor.shape[0] for tensor in tensors if is_kind(tensor.name) and tensor.shape), default=None)


def vocabulary_findings(model: Model, tokens: Tokens) -> Iterator[Finding]:
    """Checks the size of the embedding against the config, and against the tokenizer's `tokens`."""
    if not (count := embedding_count(model)):
        return
    stated, head_count = own_config(model).vocab_size, embedding_count(model, tensor_names.is_head)
    if stated is not None and (stated != (head_count or count) or stated > count):
        held = f"the embedding has {count:,} rows" + (f" and the head {head_count:,}" if head_count else "")
        fix = "Use the config.json that was saved with these weights."
        yield Finding(model.name, "vocab-size", f"config.json has vocab_size {stated:,}, but {held}.", fix)
    placeholders = TokenizerFiles(model).media_tokens if tokens else []
    if beyond := [token for token in tokens[count:] if token is not None and token not in placeholders]:
        cause = f"The tokenizer has ids beyond the embedding's {count:,} rows: {len(beyond):,}, first {beyond[0]!r}."
        fix = "Use the tokenizer that was saved with these weights, or add embeddings for these tokens."
        yield Finding(model.name, "token-ids", cause, fix)


def tie_findings(model: Model, quick: bool) -> Iterator[Finding]:
    """Checks the stored head against the config. With `quick`, only a head of another shape is seen to differ."""
    shapes_differ = embedding_count(model, tensor_names.is_head) != embedding_count(model)
    if (shapes_differ or not quick) and is_falsely_tied(own_config(model), model.stored):
        cause = "config.json ties the head to the embedding, but the stored head differs, so a loader may lose it."
        yield Finding(model.name, "tied", cause, "Set `tie_word_embeddings` to false, as `graft heal` does.")
    yield from missing_head_findings(model)


def missing_head_findings(model: Model) -> Iterator[Finding]:
    """Checks that a model that generates text, and does not tie its head, stores one."""
    config = own_config(model)
    endings = ("ForCausalLM", "LMHeadModel", *(["ForConditionalGeneration"] if config.is_wrapper else []))
    generates = any(name.endswith(endings) for name in config.architectures)
    has_head = any(
        tensor_names.is_head(name) or "head" in name or "output_proj" in name for name in model.stored.tensors
    )
    if generates and not may_be_tied(config) and embedding_count(model) and not has_head:
        cause = "config.json does not tie the head, but no head is stored, so a loader makes a random one."
        yield Finding(model.name, "tied", cause, "If the model was trained tied, set `tie_word_embeddings` to true.")
