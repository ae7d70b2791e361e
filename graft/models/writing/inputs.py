"""Opens all the models of a command that writes one folder from several."""

from graft.core.config import list_refs
from graft.core.errors import InputError, Problems
from graft.models.folder import Model
from graft.models.output import ModelOutput
from graft.models.writing.destinations import is_one_file, open_input


def open_inputs(output: ModelOutput) -> dict[str, Model]:
    """Checks the output, and opens each model of its config, by reference. One that has changed since is refused."""
    assert output.config
    if is_one_file(output):
        raise InputError(f"{output.path} is named like a file, but {output.command} writes a folder.", "Name a folder.")
    models = {}
    with Problems() as problems:
        for reference in list_refs(output.config, "model"):
            with problems.checking():
                models[reference] = open_input(reference, output, problems)
    output.check_inputs()
    return models
