"""Training checkpoints, read and rewritten without JAX. The trainer writes them.

A checkpoint is a model folder whose weights are Orbax arrays, with the files named here.
"""

from upath import UPath

from graft.core.storage import is_file, is_folder, list_names, list_tree

STATE = "state"  # the Orbax arrays
CARRIED = "carried.safetensors"  # tensors that are not trained, such as a vision tower's, as the source stores them
TRAIN_CONFIG = "train_config.json"
RUN_STATE = "run_state.json"  # where the data and the schedule stand. Checkpoints with a manifest of version 1 lack it
MANIFEST = "manifest.json"
# Present while a folder is being written or removed. It tells a save that was cut short from a lost manifest.
UNFINISHED = "unfinished"


def is_training_checkpoint(folder: UPath) -> bool:
    return is_file(folder / TRAIN_CONFIG) and is_folder(folder / STATE)


def model_files(folder: UPath) -> dict[str, int]:
    """Returns the sizes of the files in a checkpoint that belong to its model: the config and the side files."""
    own = (STATE, CARRIED, TRAIN_CONFIG, RUN_STATE, MANIFEST, UNFINISHED)
    return {name: size for name, size in list_tree(folder).items() if name.partition("/")[0] not in own}


def saved_steps(checkpoints: UPath) -> list[int]:
    """Returns the steps that have a folder in a run's `checkpoints/`, newest first."""
    return sorted((int(name) for name in list_names(checkpoints) if name.isdecimal()), reverse=True)
