"""The tokenizer files and generation_config.json of a merge's output, with every token id right in every file."""

import re
from collections.abc import Iterator

from graft.core.errors import InputError, Problems
from graft.core.storage import Json
from graft.merge.config import MergeConfig
from graft.merge.inputs import Inputs
from graft.merge.tokenizer.chat import ChatChoice, choose_chat
from graft.merge.vocabulary import Vocabulary
from graft.models.config import CONFIG_FILE, ModelConfig
from graft.models.tokenizer.compare import TokenizerGroup
from graft.models.tokenizer.editor import TokenizerEditor
from graft.models.tokenizer.files import GENERATION_CONFIG, TOKENIZER_CONFIG, TokenizerFiles, is_tokenizer_file
from graft.models.tokenizer.token_ids import NewId, ids_by_key, renumber_config, with_token_ids
from graft.models.vocabulary import missing_embeddings

_OPTIONAL_IDS = re.compile("bos|eos|pad|sep|unk|mask|cls|suppress|bad_words")  # a config may lack these


def merged_tokenizer_files(
    merge: MergeConfig, inputs: Inputs, groups: list[TokenizerGroup], vocabulary: Vocabulary | None, config: ModelConfig
) -> tuple[ModelConfig, dict[str, bytes]]:
    """Starts from the files of the tokenizer's source. Returns `config` with matching token ids, and the files."""
    group_of = {member: group for group in groups for member in group.members}
    source = vocabulary.source if vocabulary else min(group_of, default=0)
    own = group_of.get(source)
    editor = TokenizerEditor(TokenizerFiles(inputs.models[source]))
    if not (merge.copy_tokenizer or vocabulary or merge.chat_template):
        editor.files.clear()
    if not own:
        if merge.chat_template:
            raise InputError(f"`chat_template` needs a tokenizer in {inputs.names[0]}.", "Copy its files in.")
        generation = _generation_source(inputs, [source])
        editor.take_generation_config(TokenizerFiles(inputs.models[generation]), lambda index: index)
        return config, editor.files

    ids = vocabulary.ids if vocabulary else own.ids
    if vocabulary and vocabulary.tokens != own.tokens:
        _rebuild_tokenizer(editor, vocabulary, own)
    chat = choose_chat(merge, groups, inputs.num_merged, own, ids) if editor.files else ChatChoice()
    _check_end_of_turn(chat, ids, groups)
    generation = _generation_source(inputs, [source] if chat.model is None else [chat.model, source])
    editor.take_generation_config(TokenizerFiles(inputs.models[generation]), _following(group_of.get(generation), ids))
    _check_needed_ids(config, group_of.get(0), ids, inputs.names[0])
    config = renumber_config(config, _following(group_of.get(0), ids))
    if chat.templates:
        editor.set_chat_templates(chat.templates)
    if chat.stops or source != 0 or generation != 0:
        config = with_token_ids(config, _set_bos_and_eos(editor, chat, own, ids))
    with Problems() as problems:
        for cause, fix in _ids_without_embeddings(editor, config, ids, inputs.names[source]):
            problems.add(cause, fix)
    return config, editor.files


def _check_end_of_turn(chat: ChatChoice, ids: dict[str, int], groups: list[TokenizerGroup]) -> None:
    """Refuses a chat template whose answers would never end, since the output lacks the token that ends them."""
    if not (end := chat.missing_end(ids)):
        return
    fix = "Use a template that the models were trained with, as `chat_template: auto` does."
    if any(end in group.ids for group in groups):
        fix = "Keep that token with `tokenizer: {source: union}`. For no chat model, set `chat_template: none`."
    raise InputError(f"The chat template ends answers with {end}, which the output's vocabulary lacks.", fix)


def _check_needed_ids(config: ModelConfig, group: TokenizerGroup | None, ids: dict[str, int], model: str) -> None:
    """Refuses a vocabulary without a token that the model itself needs, such as the one that stands for an image."""
    for key, numbers in ids_by_key(config.implied_token_ids | config.values).items():
        tokens = [group.token(number) for number in numbers] if group and not _OPTIONAL_IDS.search(key) else []
        if lost := [token for token in tokens if token is not None and token not in ids]:
            cause = f"`{key}` in the config.json of {model} is {lost[0]}, which the output's vocabulary lacks."
            raise InputError(cause, f"Set `tokenizer.source` to union, or to {model}.")


def _generation_source(inputs: Inputs, preferred: list[int]) -> int:
    """The first of the preferred or merged inputs that has a generation_config.json, or 0 if none has."""
    candidates = [*preferred, *range(inputs.num_merged)]
    return next((index for index in candidates if TokenizerFiles(inputs.models[index]).has(GENERATION_CONFIG)), 0)


def _following(group: TokenizerGroup | None, ids: dict[str, int]) -> NewId:
    """Maps the ids of an input to those of the same tokens in the output. An id with no token stays as it is."""

    def new_id(index: int) -> int | None:
        token = group.token(index) if group else None
        return index if token is None else ids.get(token)

    return new_id


def _rebuild_tokenizer(editor: TokenizerEditor, vocabulary: Vocabulary, own: TokenizerGroup) -> None:
    from graft.merge.tokenizer.union import set_merged_vocabulary  # a plain merge needs no tokenizers library

    set_merged_vocabulary(editor, vocabulary)
    roles = {f"{role}_token": token for role, token in own.roles.items() if token in vocabulary.ids}
    editor.update(TOKENIZER_CONFIG, {key: roles[key] for key in roles if key not in editor.source.tokenizer_config})


def _set_bos_and_eos(editor: TokenizerEditor, chat: ChatChoice, own: TokenizerGroup, ids: dict[str, int]) -> Json:
    """Makes the tokenizer and generation_config.json name the same BOS and EOS. Returns the keys for config.json."""
    stops = [token for token in chat.stops if token in ids] or [token for token in own.stops if token in ids]
    bos = chat.bos if chat.bos in ids else own.roles.get("bos")
    token_ids: Json = {}
    roles = {}
    if bos and bos in ids:
        token_ids["bos_token_id"], roles["bos"] = ids[bos], bos
    if stops:
        token_ids["eos_token_id"] = [ids[token] for token in stops] if len(stops) > 1 else ids[stops[0]]
        roles["eos"] = stops[0]
    editor.set_special_tokens({f"{role}_token": token for role, token in roles.items() if token != own.roles.get(role)})
    editor.update(GENERATION_CONFIG, token_ids)
    return token_ids


def _ids_without_embeddings(
    editor: TokenizerEditor, config: ModelConfig, ids: dict[str, int], model: str
) -> Iterator[tuple[str, str]]:
    """Yields a cause and a fix for each file of the output that has ids beyond its embedding."""
    if (size := config.vocab_size) is None:
        return
    error = missing_embeddings(model, ids, size, editor.source.media_tokens, of="the output")
    if error and any(map(is_tokenizer_file, editor.files)):
        yield (
            error.cause,
            "Add `tokenizer: {source: base}` to drop them, or name the model as the source to give them embeddings.",
        )
    stated = {GENERATION_CONFIG: editor.json(GENERATION_CONFIG), CONFIG_FILE: config.to_json()}
    for name, settings in stated.items():
        for key, values in ids_by_key(settings).items():
            if max(values) >= size:
                cause = f"`{key}` in the output's {name} would be {max(values)}, beyond its {size:,} embeddings."
                yield cause, "Correct it in the model that the file comes from."
