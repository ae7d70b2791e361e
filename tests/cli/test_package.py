"""What an install gets."""

import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.utils import canonicalize_name

import graft
from graft.core import extras
from tests.support.outside import ROOT

PACKAGE = Path(graft.__file__).parent
HELP = """
import json, sys
before = set(sys.modules)
from graft.cli import main
try:
    main()
finally:
    print(json.dumps([name for name in sys.modules if name not in before]), file=sys.stderr)
"""


def package_files():
    folders = [folder for folder in PACKAGE.iterdir() if folder.is_dir()]  # rglob does not follow their links
    paths = [*PACKAGE.iterdir(), *(path for folder in folders for path in folder.rglob("*"))]
    return [path for path in paths if path.is_file() and "__pycache__" not in path.parts]


def test_the_wheel_holds_every_file_of_the_package_once():
    packed = [Path(file.distribution_path) for file in WheelBuilder(str(ROOT)).recurse_included_files()]
    assert sorted(packed) == sorted(path.relative_to(PACKAGE.parent) for path in package_files())
    assert {"graft/configs/schemas/recipe.json", "graft/trainer/config.py"} <= {path.as_posix() for path in packed}


def test_whatever_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needs = [*project["dependencies"], *(need for extra in project["optional-dependencies"].values() for need in extra)]
    declared = {canonicalize_name(re.match(r"[\w-]+", need)[0]) for need in needs} | {"pydantic-core"}  # pydantic's own
    sources = "".join(path.read_text(encoding="utf-8") for path in package_files() if path.suffix == ".py")
    imported = set(re.findall(r"^ *(?:from|import) (\w+)(?=[\w.]*(?: import| as|$))", sources, re.MULTILINE))
    providers = packages_distributions()
    others = imported - sys.stdlib_module_names - {"graft"}
    assert not {name for name in others if declared.isdisjoint(map(canonicalize_name, providers[name]))}


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["merge", "-h"]])
def test_help_imports_nothing_heavy(arguments):
    done = subprocess.run([sys.executable, "-c", HELP, *arguments], capture_output=True, text=True, check=True)
    modules = json.loads(done.stderr)
    assert "graft" in done.stdout
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    assert not packages & {
        "numpy",
        "fsspec",
        "upath",
        "ruamel",
        "jax",
        "ray",
        "numba",
        "huggingface_hub",
        "transformers",
    }
    assert "pydantic" not in packages or "merge" in arguments  # typer loads it to parse options
    assert {name.split(".")[1] for name in modules if name.startswith("graft.")} == {"cli", "core"}


def test_an_install_command_suits_the_running_environment(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(extras, "find_spec", lambda name: True)
    assert extras.install_command("gcsfs") == '"/my env/python" -m pip install gcsfs'
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert extras.install_command("jax[tpu]") == 'uv pip install --python "/my env/python" "jax[tpu]"'
