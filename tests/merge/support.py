"""Tiny families of fine-tunes, and ways to merge them."""

import json
import pickle

import numpy as np
from safetensors.numpy import save_file

from graft.commands.merge import MergeConfig, merge
from graft.core.config import validate
from graft.core.hosts import THIS_PROCESS
from tests.support.tiny import load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_json

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MLP = "model.layers.1.mlp.up_proj.weight"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m['content'] }}<|im_end|>{% endfor %}"

# Settings under which each method does all of its work.
METHODS = {
    "passthrough": (1, False, {"scale": 0.5}),
    "linear": (3, False, {"weight": 0.4}),
    "slerp": (1, True, {"t": 0.3}),
    "nuslerp": (2, True, {"weight": 0.4}),
    "multislerp": (3, True, {"weight": 0.4}),
    "karcher": (3, False, {}),
    "model_stock": (3, True, {}),
    "task_arithmetic": (3, True, {"weight": 0.4}),
    "ties": (3, True, {"weight": 0.4, "density": 0.5}),
    "breadcrumbs": (3, True, {"weight": 0.4, "density": 0.5}),
    "breadcrumbs_ties": (3, True, {"weight": 0.4, "density": 0.5}),
    "dare_linear": (3, True, {"weight": 0.4, "density": 0.5}),
    "dare_ties": (3, True, {"weight": 0.4, "density": 0.5}),
    "della": (3, True, {"weight": 0.4, "density": 0.5}),
    "della_linear": (3, True, {"weight": 0.4, "density": 0.5}),
    "sce": (3, True, {"select_topk": 0.5}),
    "nearswap": (1, True, {"t": 0.01}),
    "arcee_fusion": (1, True, {}),
    "ram": (3, True, {"epsilon": 0.02}),
    "ramplus_tl": (3, True, {"epsilon": 0.02}),
}


def recipe(method, base, models, **parameters):
    count, with_base, usual = METHODS[method]
    settings = {"merge_method": method, "models": [{"model": str(model)} for model in models[:count]]}
    return settings | {"parameters": usual | parameters} | ({"base_model": str(base)} if with_base else {})


def average(*models, **settings):
    return {
        "merge_method": "linear",
        "models": [{"model": str(m)} for m in models],
        "parameters": {"weight": 1},
    } | settings


def fine_tune(folder, seed, dtype=np.float32, spread=0.02, edit=None, **changes):
    """The base model (seed 0) plus noise, of which a share is common to all fine-tunes."""
    config = tiny_config(**changes)
    base, common, own = (tiny_tensors(config, s) for s in (0, 1000, seed))
    size = 10 * spread * bool(seed)
    tensors = {n: (base[n] + size * (own[n] + common[n] / 2 - 1.5 * (base[n].ndim == 1))).astype(dtype) for n in base}
    if edit:
        edit(tensors)
    return tiny_model(folder, dtype=dtype, tensors=tensors, **changes)


def family(folder, count=3, **options):
    base, *models = (fine_tune(folder / (f"tune{i}" if i else "base"), i, **options) for i in range(count + 1))
    return base, models


def spoil(name, value):
    def edit(tensors):
        tensors[name].flat[77] = value

    return edit


def bare(path, **tensors):
    save_file({name: np.asarray(values, order="C") for name, values in tensors.items()}, path)
    return path


def edit_json(path, **changes):
    write_json(path, read_json(path) | changes)


def add_tokens(folder, *tokens):
    """Special tokens, after the last id."""
    data = read_json(folder / "tokenizer.json")
    first = max(len(data["model"]["vocab"]), data["added_tokens"][-1]["id"] + 1)
    data["added_tokens"] += [{**data["added_tokens"][0], "id": first + i, "content": t} for i, t in enumerate(tokens)]
    write_json(folder / "tokenizer.json", data)
    return folder


def rename_token(folder, old, new):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text(encoding="utf-8").replace(json.dumps(old), json.dumps(new)), encoding="utf-8")
    return folder


def make_chatty(folder, stop="<|im_end|>", stop_id=2, template=TEMPLATE):
    edit_json(folder / "tokenizer_config.json", eos_token=stop, chat_template=template)
    edit_json(folder / "generation_config.json", eos_token_id=stop_id)
    edit_json(folder / "config.json", eos_token_id=stop_id)
    return folder


class PretendHosts:
    """Hosts that share no memory, and whose tasks end in the reverse order."""

    def __init__(self, count, cores=1):
        self.count, self.cores, self.tasks = count, cores, []

    def spread(self, work, tasks):
        self.tasks += tasks
        for index in reversed(range(len(tasks))):
            their_work, their_task = pickle.loads(pickle.dumps((work, tasks[index])))
            yield index, pickle.loads(pickle.dumps(their_work(their_task)))


def run(settings, out, hosts=THIS_PROCESS):
    return merge(validate(MergeConfig, json.loads(json.dumps(settings, default=str)), "the test"), out, hosts)


def merged(settings, out):
    run(settings, out)
    return load_tensors(out)


def merged_values(folder, method, *inputs, **settings):
    """Merges one tensor. The first input is the base, if the method has one."""
    folder.mkdir(exist_ok=True)
    files = [bare(folder / f"{i}.safetensors", w=np.asarray(x, np.float32)) for i, x in enumerate(inputs)]
    base = {"base_model": files.pop(0)} if METHODS.get(method, (0, False))[1] else {}
    settings = {"merge_method": method, "models": files, **base, **settings}
    return merged(settings, folder / "out")["w"]


def model_bytes(folder):
    """The files that must not depend on how the work was done."""
    names = {f.name for f in folder.iterdir() if f.name.endswith((".safetensors", ".json", ".jinja"))}
    names.discard("graft_card.json")  # which names the inputs
    return {name: (folder / name).read_bytes() for name in names}
