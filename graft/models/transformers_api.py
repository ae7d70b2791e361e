"""Access to transformers. It takes over a second to import, so only the commands that need it come here."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from graft.core.errors import InputError
from graft.models.config import ModelConfig

MAX_LAYERS = 1000


def import_transformers() -> ModuleType:
    """Returns the transformers package, without its notice that PyTorch is not installed."""
    with quiet_transformers():
        import transformers
    return transformers


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides what transformers logs inside the block. graft reports problems itself."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def resolve_config(config: ModelConfig) -> Any:
    """Builds transformers' own config object, with every default and derived value. A model's code is never run."""
    if (config.num_hidden_layers or 0) > MAX_LAYERS:  # transformers would build a list for any number
        cause = f"{config.source}: `num_hidden_layers` is over the limit of {MAX_LAYERS:,}."
        raise InputError(cause, "Restore the model's original config.json.")
    values = copy.deepcopy(config.to_json())  # transformers changes what it is given
    values.pop("model_type", None)
    model_type = config.model_type
    if model_type == "mistral" and "layer_types" in values:  # as AutoConfig.from_pretrained reads such a file
        model_type = "ministral"
    transformers = import_transformers()
    if model_type not in transformers.CONFIG_MAPPING:
        cause = f"{config.source}: transformers {transformers.__version__} does not know the model type `{model_type}`."
        raise InputError(cause, "Upgrade transformers, or use another model.")
    try:
        with quiet_transformers():
            return transformers.CONFIG_MAPPING[model_type](**values)
    except Exception as error:  # its checks raise many unrelated types
        cause = f"{config.source}: transformers cannot read it: {' '.join(str(error).split())[:300].rstrip('.')}."
        raise InputError(cause, "Correct that value, or restore the model's original config.json.") from None
