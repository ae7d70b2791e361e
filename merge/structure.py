"""Checks that the output's tensors make the model that its config describes. That config is the first input's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from graft.merge.inputs import Inputs
from graft.models.modules import is_in_decoder
from graft.models.tensor_names import is_head, is_recomputed, natural_order, place_of, stacks_of

Shapes = Mapping[str, tuple[int, ...]]
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def find_misfit(inputs: Inputs, output: Shapes) -> str | None:
    """Says how these tensors differ from a model of the first input's architecture, or returns None if they do not.

    The number of layers and of tokens may differ, and so may the head and the draft layers: the config follows those.
    """
    if not inputs.configs[0]:
        return None
    first = {name: inputs.fixed_shape(0, tensor) for name, tensor in inputs.tensors[0].items()}
    own_rest, own_layers = _split(first, inputs.drafts[0])
    rest, layers = _split(output, inputs.output_drafts)
    roots = {name.partition(".")[0] for name in stacks_of([*first, *output])}
    architectures = inputs.configs[0].architectures

    def is_extra(name: str) -> bool:
        """Whether it lies beside a language model, as a value head does, so that the model runs without it."""
        is_in_model = name.partition(".")[0] in roots or any("." not in stack for stack, _ in own_layers)
        generates = all(each.endswith(_GENERATING) for each in architectures)
        return generates and not is_in_model and "lm_head" not in name and is_in_decoder(name, inputs.configs[0])

    differences = _differences(
        {name: shape for name, shape in own_rest.items() if name in rest or not is_extra(name)},
        {name: shape for name, shape in rest.items() if name in own_rest or not is_extra(name)},
    )
    if difference := next(differences, None):
        return difference
    if lost := {stack for stack, _ in own_layers} - {stack for stack, _ in layers}:
        return f"it would lack {min(lost)}"
    for (stack, number), parts in layers.items():
        kinds = [own for (own_stack, _), own in own_layers.items() if own_stack == stack] or [{}]
        if parts not in kinds:
            closest = min(kinds, key=lambda kind: len(kind.items() ^ parts.items()))
            return next(_differences(closest, parts, f"{stack}.{number}."))
    return None


def find_gap(inputs: Inputs, output: Shapes, unshared: Iterable[str]) -> str | None:
    """Names an unshared tensor that its layer would lack, although other layers of the output have theirs.

    The first input may be the damaged one, so a layer like one of its own is not always whole.
    """
    _, layers = _split(output, inputs.output_drafts)
    usual = {(stack, part) for (stack, _), parts in layers.items() for part in parts}
    for name in unshared:
        place = place_of(name)
        if name not in output and place and (place.stack, place.layer) in layers and (place.stack, place.rest) in usual:
            return f"it would lack {name}"
    return None


def _split(shapes: Shapes, drafts: set[str]) -> tuple[Shapes, Mapping[tuple[str, int], Shapes]]:
    """Returns the tensors outside the layers, and those of each layer by their names within it."""
    rest: dict[str, tuple[int, ...]] = {}
    layers: dict[tuple[str, int], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in shapes.items():
        if name in drafts or is_recomputed(name) or is_head(name):
            continue
        if place := place_of(name):
            layers[place.stack, place.layer][place.rest] = shape
        else:
            rest[name] = shape
    return rest, layers


def _differences(wanted: Shapes, found: Shapes, prefix: str = "") -> Iterator[str]:
    for name in sorted(wanted.keys() | found.keys(), key=natural_order):
        if name not in found:
            yield f"it would lack {prefix}{name}"
        elif name not in wanted:
            yield f"it would have no use for {prefix}{name}"
        elif wanted[name] != found[name]:
            yield f"{prefix}{name} would be {list(found[name])}, not {list(wanted[name])}"
