"""`--help`, `-h`, `--version` and `--quiet`, for every command."""

import re
import shlex
import shutil

import pytest
import typer
from typer.testing import CliRunner

from graft import __version__
from graft.cli import build_app
from tests.support.command import graft
from tests.support.tiny import SAMPLE, load_tensors, write_json, write_yaml

TOP = typer.main.get_command(build_app())
QUICK_COMMANDS = {"init", "status", "cluster status"}


def walk(command, words=()):
    yield " ".join(words), command
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, (*words, name))


COMMANDS = dict(walk(TOP))


def printed(*arguments, code=0):
    result = CliRunner().invoke(build_app(), arguments, prog_name="graft", catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_version():
    assert graft("--version").stdout == f"graft {__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_plain_and_complete(name):
    text = printed(*name.split(), "--help")
    assert printed(*name.split(), "-h") == text
    assert not re.search(r"<\w+>|\b(bool|str|int|float|None|TEXT\]|INTEGER|BOOLEAN|mend)\b", text)
    assert not re.search(r"[a-z]\.\.\.$", text, re.MULTILINE)  # a summary that was cut short
    for param in COMMANDS[name].params:
        if not param.hidden:
            assert param.help, param.name
            assert getattr(param, "is_flag", False) or param.metavar, param.name


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name):
    examples = re.search(r"^  Examples?:\n((?:    graft .*\n)+)", printed(*name.split(), "--help"), re.MULTILINE)[1]
    for line in examples.splitlines():
        assert line.strip().startswith(f"graft {name}")
        command, words = TOP, shlex.split(line)[1:]
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        if words != ["--help"]:
            command.make_context("graft", words)


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if not hasattr(command, "commands")])
def test_every_long_command_has_quiet(name):
    assert ("--quiet" in printed(*name.split(), "--help")) == (name not in QUICK_COMMANDS)


def test_mergekits_flags_are_hidden():
    assert not re.search("--cuda|--out-path|--allow-crimes", printed("merge", "--help"))


def test_merge_needs_exactly_one_output():
    assert "Missing argument 'OUT'" in printed("merge", "merge.yaml", code=2)
    assert "OUT is given twice" in graft("merge", "merge.yaml", "a", "--out-path", "b", code=2).stderr


def test_quiet_hides_notes_and_bars_but_not_warnings_errors_or_the_result(tiny, tmp_path):
    warns = shutil.copytree(tiny, tmp_path / "model")
    shutil.copy(warns / "model.safetensors", warns / "model-00001-of-00001.safetensors")  # the weights twice
    names = dict.fromkeys(load_tensors(tiny), "model-00001-of-00001.safetensors")
    write_json(warns / "model.safetensors.index.json", {"weight_map": names})
    loud, quiet = graft("reshard", warns, tmp_path / "loud"), graft("reshard", warns, tmp_path / "quiet", "--quiet")
    warnings = [line for line in loud.stderr.splitlines() if line.startswith("warning:")]
    assert 0 < len(warnings) < len(loud.stderr.splitlines())
    assert quiet.stderr.splitlines() == warnings
    assert quiet.stdout == loud.stdout.replace(str(tmp_path / "loud"), str(tmp_path / "quiet"))
    assert graft("reshard", tmp_path / "absent", tmp_path / "out", "-q", code=2).stderr.startswith("error:")


def test_quiet_hides_the_output_of_workers_and_keeps_the_log(tiny, tmp_path):
    training = {"model": tiny, "data": SAMPLE / "en.valid.jsonl", "sequence_length": 16, "batch_size": 2, "steps": 2}
    recipe, out = write_yaml(tmp_path / "recipe.yaml", {"stages": {"trained": {"train": training}}}), tmp_path / "out"
    done = graft("run", recipe, "-o", out, "--quiet")
    assert done.stderr == ""
    assert f"Report: {out / 'report.html'}" in done.stdout
    assert "Stage 1 of 1" in graft("logs", out).stdout
    assert graft("logs", out, "--quiet").stdout == ""
