"""A flag that is given twice repeats or is refused, in every command."""

import pytest
from typer.core import TyperOption
from typer.testing import CliRunner

from graft.cli import build_app
from tests.cli.test_help import COMMANDS

LEAVES = {name: command for name, command in COMMANDS.items() if not hasattr(command, "commands")}


@pytest.mark.parametrize("name", LEAVES)
def test_no_option_silently_keeps_only_its_last_value(name):
    command = LEAVES[name]
    for option in (param for param in command.params if isinstance(param, TyperOption) and not param.count):
        first, second = option.opts[0], (option.secondary_opts or option.opts)[-1]
        words = [first, second] if option.is_flag else [first, "1", second, "2"]
        if option.multiple:
            context = command.make_context("graft", words, resilient_parsing=True)
            assert [float(value) for value in context.params[option.name]] == [1, 2], option.name
        else:
            with pytest.raises(Exception, match="is given 2 times"):
                command.make_context("graft", words)


def test_the_refusal_names_the_flag_and_exits_2():
    result = CliRunner().invoke(build_app(), ["chat", "model", "--prompt", "a", "--prompt=b"], prog_name="graft")
    assert result.exit_code == 2 and "--prompt is given 2 times" in result.output
