"""The table of an adapter's parameters, as the trainer holds them: stacked by layer, like those of `param_table`.

LoRA (Hu et al. 2021, arXiv:2106.09685) trains W + scale * B @ A, with W frozen. There is one A and one B for each of
transformers' modules. So Phi's q, k and v share an A, as they do in peft, which adapts the fused `qkv_proj`.
"""

from dataclasses import dataclass
from functools import cached_property

from graft.core.errors import InputError
from graft.models.adapter_writing import AdapterPlan
from graft.models.architecture import Architecture
from graft.models.decoder import StoredDecoder
from graft.models.families import FAMILIES
from graft.models.params import EMBEDDING, HEAD, Axis, Param, Role, param_table
from graft.models.stored_layout import TensorLayout
from graft.weights.header import Tensor
from graft.weights.training.manifest import TensorNames

A, B, NEW_ROWS = "lora_A", "lora_B", "new_rows"  # each follows a module's name. Checkpoints store these names


@dataclass(frozen=True)
class LoraTable:
    arch: Architecture
    rank: int
    scale: float
    target_modules: tuple[str, ...] = ()  # the ends of the modules' names. None stands for all
    whole: tuple[str, ...] = ()  # the embeddings and heads that are trained whole
    extended: tuple[str, ...] = ()  # those of which only the rows of `new_ids` are
    new_ids: range = range(0)

    @cached_property
    def modules(self) -> dict[str, list[Param]]:
        """The adapted modules, such as layers.mlp.up_proj, each with the projections that it holds, in order."""
        found = _adaptable_modules(self.arch)
        by_target = {each: [name for name in found if name.endswith(f".{each}")] for each in self.target_modules}
        if unknown := [target for target, names in by_target.items() if not names]:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in found))
            cause = f"`lora.target_modules` holds `{unknown[0]}`, which graft cannot adapt in this model."
            raise InputError(cause, f"Choose from {known}. To adapt them all, remove the key.")
        chosen = {name for names in by_target.values() for name in names}
        return {name: parts for name, parts in found.items() if name in chosen or not chosen}

    @cached_property
    def params(self) -> dict[str, Param]:
        """The adapter's parameters by name. Their axes are too short to shard by the rules of the decoder's."""
        table, matrix = param_table(self.arch), (Axis.OTHER, Axis.OTHER)
        params = [table[name] for name in self.whole]
        for name in self.extended:
            params.append(
                Param(new_rows_name(name), (len(self.new_ids), table[name].shape[1]), matrix, table[name].role)
            )
        for module, parts in self.modules.items():
            layers, inputs, outputs = parts[0].layers, parts[0].shape[-1], sum(part.shape[-2] for part in parts)
            for factor, shape in ((A, (self.rank, inputs)), (B, (outputs, self.rank))):
                axes = (Axis.LAYER, *matrix)
                params.append(Param(f"{module}.{factor}", (len(layers), *shape), axes, Role.PROJECTION, layers))
        return {param.name: param for param in params}

    @cached_property
    def frozen(self) -> dict[str, Param]:
        """The decoder's parameters that the adapter does not replace."""
        return {name: param for name, param in param_table(self.arch).items() if name not in self.whole}

    def changed_by(self, name: str) -> Param:
        """Returns the decoder's parameter that one of the adapter's changes: the first, if there are several."""
        module = name.rpartition(".")[0]
        return self.modules[module][0] if module in self.modules else param_table(self.arch)[f"{module}.weight"]

    def plan(self, decoder: StoredDecoder) -> AdapterPlan:
        """Plans the PEFT adapter."""
        layout, table = decoder.layout, param_table(self.arch)
        ranks = {
            self._stored_name(f"{module}.{A}", layout, layer): self.rank
            for module, parts in self.modules.items()
            for layer in parts[0].layers
        }
        saved = {layout.tensor_name(name): table[name].shape for name in self.whole}
        if self.saves_tied_head:
            saved[layout.tensor_name(HEAD)] = table[EMBEDDING].shape
        return AdapterPlan(
            decoder.model,
            ranks,
            self.scale,
            saved={name: Tensor(name, "F32", shape) for name, shape in saved.items()},
            tokens={layout.tensor_name(name): self.new_ids for name in self.extended},
            more_settings={"ensure_weight_tying": self.saves_tied_head},
        )

    @property
    def saves_tied_head(self) -> bool:
        """Whether the adapter holds the embedding a second time, as the head, which peft asks for."""
        return self.arch.tie_word_embeddings and EMBEDDING in self.whole

    def tensor_names(self, decoder: StoredDecoder) -> dict[str, TensorNames]:
        """Returns each parameter's keys in the PEFT adapter."""
        plan, names = self.plan(decoder), {}
        for name, param in self.params.items():
            stored = self._stored_name(name, decoder.layout, "*" if param.layers else None)
            keys = dict(zip((A, B), plan.factor_keys(stored), strict=True))
            keys |= {NEW_ROWS: plan.tokens_key(stored), "weight": plan.saved_key(stored)}
            names[name] = TensorNames(keys[name.rpartition(".")[2]], (param.layers,) if param.layers else ())
        return names

    def _stored_name(self, name: str, layout: TensorLayout, layer: int | str | None) -> str:
        return layout.tensor_name(layout.place(self.arch, self.changed_by(name))[0], layer)


def new_rows_name(embedding: str) -> str:
    return embedding.removesuffix("weight") + NEW_ROWS


def _adaptable_modules(arch: Architecture) -> dict[str, list[Param]]:
    """Returns the layers' linear modules. transformers keeps routers and routed experts as bare parameters."""
    layout = TensorLayout(stored=FAMILIES[arch.model_type].stored[0])  # a family's layouts differ only in their experts
    modules: dict[str, list[Param]] = {}
    for param in param_table(arch).values():
        if param.layers and param.role is Role.PROJECTION and Axis.EXPERT not in param.axes:
            stack = param.name.removesuffix(param.local_name)
            modules.setdefault(stack + layout.place(arch, param)[0].removesuffix(".weight"), []).append(param)
    return modules
