"""Prints the release's commands and the options of each, as JSON."""

import json

import typer

from graft.cli import build_app


def options_by_command(command, words):
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    found = {" ".join(words): [name for option in options for name in option.opts]}
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= options_by_command(subcommand, [*words, name])
    return found


print(json.dumps(options_by_command(typer.main.get_command(build_app()), [])))
