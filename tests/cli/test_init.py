"""`graft init`, and the configs that it copies."""

import gzip
import json
import shlex

import pytest
from typer.testing import CliRunner

from graft.cli import build_app
from graft.commands.init import examples, init
from graft.core.errors import InputError
from graft.launch.clusters import ClusterFile
from graft.merge.config_files import read_merges
from graft.pipeline.recipes import load_recipe
from graft.pipeline.recipes.planning import plan_training
from tests.merge.support import make_chatty
from tests.support.families import tiny_family
from tests.support.large_models import config_only
from tests.support.multimodal import tiny_wrapper
from tests.support.outside import ROOT
from tests.support.tiny import tiny_model

HUB_MODELS = ["mistralai/Mistral-7B-v0.3", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CURRENT_BASES = {  # with their published counts of text parameters, in billions: all, and active
    "gemma3-12b": ("google/gemma-3-12b-pt", 11.8, 11.8),
    "qwen3.5-9b": ("Qwen/Qwen3.5-9B-Base", 9.0, 9.0),
    "qwen3-30b-a3b": ("Qwen/Qwen3-30B-A3B-Base", 30.5, 3.3),
}


def of_kind(*kinds):
    return [name for name, example in examples().items() if example.kind in kinds]


def printed(*arguments):
    result = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Small files wherever the configs expect a user's. A folder of a Hub id's name is taken before the Hub."""
    folder = tmp_path_factory.mktemp("project")
    for model in [*HUB_MODELS, "runs/expanded", "runs/quickstart/trained/model"]:
        tiny_model(folder / model, max_position_embeddings=4096)
    gemma, qwen, qwen_moe = (folder / base for base, _, _ in CURRENT_BASES.values())
    tiny_wrapper(gemma, "gemma3", max_position_embeddings=4096)
    tiny_family(qwen, "qwen3_5", max_position_embeddings=4096)
    tiny_family(qwen_moe, "qwen3_moe", max_position_embeddings=4096)
    make_chatty(folder / HUB_MODELS[2])
    new_rows = {"format": 1, "first_new_id": 380, "count": 4}
    (folder / "runs/expanded/graft_vocabulary.json").write_text(json.dumps(new_rows), encoding="utf-8")
    for number in range(90):
        tiny_model(folder / f"models/tune-{number}", seed=number)
    (folder / "data").mkdir()
    for part in ("train", "valid"):
        text = gzip.compress((ROOT / f"configs/sample/en.{part}.jsonl").read_bytes())
        for language in ("ko", "fi", "en"):
            (folder / f"data/{language}.{part}.jsonl.gz").write_bytes(text)
    return folder


@pytest.mark.parametrize("name", of_kind("recipe", "train", "merge"))
def test_the_next_command_passes_its_checks(name, project, monkeypatch):
    monkeypatch.chdir(project)
    program, *arguments = shlex.split(printed("init", name).splitlines()[-1])
    elsewhere = ["-o", "runs/new"] if name == "quickstart" else []  # its own folder has the chat vector's input
    plan = json.loads(printed(*arguments, *elsewhere, "--json"))
    assert program == "graft" and "--dry-run" in arguments
    if name.endswith(("-tpu", "-gpu")):
        assert [stage["command"] for stage in plan["stages"].values()] == ["expand", "train", "eval", "export"]
    if name == "karcher":
        assert len(plan["inputs"]) == 90


@pytest.mark.parametrize("language", ["korean", "finnish"])
@pytest.mark.parametrize(("kind", "target"), [("tpu", "v4-32"), ("tpu", "v5e-16"), ("gpu", "h100-8")])
def test_a_7b_recipe_fits_the_machines_that_it_names(language, kind, target, tmp_path):
    config_only(tmp_path / HUB_MODELS[0], "mistral-7b", vocab_size=32768, sliding_window=None)
    file = init(f"{language}-{kind}")["file"]
    assert target in (tmp_path / file).read_text(encoding="utf-8")
    assert plan_training(load_recipe(file), target, False, 0.45)["fits"]


@pytest.mark.parametrize("base", CURRENT_BASES)
@pytest.mark.parametrize(
    ("kind", "target"), [("tpu", "v4-64"), ("tpu", "v5e-64"), ("tpu", "v6e-64"), ("gpu", "h100-8")]
)
def test_a_recipe_for_a_current_base_fits_a_granted_slice_and_eight_h100s(base, kind, target, tmp_path):
    model, parameters, active = CURRENT_BASES[base]
    config_only(tmp_path / model, base)
    file = init(f"{base}-{kind}")["file"]
    assert target in (tmp_path / file).read_text(encoding="utf-8")
    plan = plan_training(load_recipe(file), target, False, 0.45)
    assert plan["fits"] and plan["attention"] == {"tpu": "splash", "gpu": "cudnn"}[kind]
    assert (plan["parameters"], plan["active_parameters"]) == pytest.approx((parameters * 1e9, active * 1e9), rel=0.03)


def test_the_list_leads_with_current_bases():
    assert {name.rpartition("-")[0] for name in list(examples())[:6]} == set(CURRENT_BASES)


@pytest.mark.parametrize("name", of_kind("merge"))
def test_a_merge_has_no_key_to_warn_of(name, project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    assert read_merges(examples()[name].path) and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", of_kind("cluster"))
def test_a_cluster_file_loads(name):
    assert ClusterFile.read(init(name)["file"]).settings["backend"] == name.partition("-")[0]


def test_the_copy_finds_its_schema_wherever_the_folder_moves(tmp_path):
    init("slerp", "a folder/mine.yml")
    folder = (tmp_path / "a folder").rename(tmp_path / "moved")
    first, _, rest = (folder / "mine.yml").read_text(encoding="utf-8").partition("\n")
    schema = folder / first.removeprefix("# yaml-language-server: $schema=")
    assert schema.read_bytes() == (ROOT / "configs/schemas/merge.json").read_bytes()
    assert rest == (ROOT / "configs/merge/slerp.yaml").read_text(encoding="utf-8")


def test_nothing_is_overwritten(tmp_path):
    first = init("tpu")
    for path in (tmp_path / first["file"], tmp_path / first["schema"]):
        path.write_bytes(b"edited")
    with pytest.raises(InputError, match="overwrites nothing"):
        init("tpu")
    assert init("ssh")["schema"] == first["schema"]
    assert (tmp_path / first["file"]).read_bytes() == (tmp_path / first["schema"]).read_bytes() == b"edited"


def test_a_missing_or_wrong_name_lists_them_all(tmp_path):
    with pytest.raises(InputError) as refusal:
        init("../pyproject")
    names = sorted(path.stem for path in (ROOT / "configs").glob("*/*.yaml"))
    for text in (printed("init"), refusal.value.mend):
        rows = [line.split(maxsplit=2) for line in text.splitlines()[1:]]
        assert sorted(name for name, _, _ in rows) == names
    assert not list(tmp_path.iterdir())
