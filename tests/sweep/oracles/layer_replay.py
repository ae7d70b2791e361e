"""Compares a sliced model with its source layer by layer, without reading either config.

The source runs first. Then the sliced model runs, and each of its layers is handed the hidden state that the layer it
copies was handed. It must return what that layer returned.
Masks, rotations and shared keys are the sliced model's own. The slices must keep the first and the last layer.
"""

from collections import defaultdict
from functools import partial

import torch
from loading import logits, require, require_close


def check_layers(source, sliced, depth, order):
    """Checks that layer i of `sliced` computes what layer order[i] of `source` does."""
    stacks = [name for name, module in source.named_modules() if _is_stack(module, depth)]
    require(stacks, f"the source has no stack of {depth} layers")
    inputs, outputs, hooks = defaultdict(list), defaultdict(list), []

    def record_input(key, _, args, kwargs):
        inputs[key].append({place: _copy(value) for place, value in (dict(enumerate(args)) | kwargs).items()})

    def record_output(key, _, args, output):
        outputs[key].append(_first_tensor(output).clone())

    for stack in stacks:
        for number, layer in enumerate(source.get_submodule(stack)):
            hooks.append(layer.register_forward_pre_hook(partial(record_input, (stack, number)), with_kwargs=True))
            hooks.append(layer.register_forward_hook(partial(record_output, (stack, number))))
    try:
        expected = logits(source)
    finally:
        for hook in hooks:
            hook.remove()
    require(outputs, "the source does not call its layers as modules")

    calls, returned = defaultdict(int), []

    def replay_input(stack, number, _, args, kwargs):
        recorded = inputs[stack, order[number]]
        require(calls[stack, number] < len(recorded), f"layer {number} runs more often than layer {order[number]} did")
        theirs = recorded[calls[stack, number]]
        ours = dict(enumerate(args)) | kwargs
        hidden = 0 if args else next(iter(kwargs))
        if not returned:
            require_close(ours[hidden], theirs[hidden], "the input of the first layer")
        for place, value in ours.items():
            if place == hidden or any(value is earlier for earlier in returned):  # a second residual stream, say
                ours[place] = _copy(theirs[place])
        return tuple(ours[i] for i in range(len(args))), {name: ours[name] for name in kwargs}

    def compare_output(stack, number, _, args, output):
        theirs = outputs[stack, order[number]][calls[stack, number]]
        require_close(_first_tensor(output), theirs, f"layer {number}, a copy of layer {order[number]}")
        calls[stack, number] += 1
        returned.extend(value for value in _as_tuple(output) if torch.is_tensor(value))

    for stack in stacks:
        layers = sliced.get_submodule(stack)
        require(len(layers) == len(order), f"{stack} has {len(layers)} layers, not {len(order)}")
        for number, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(replay_input, stack, number), with_kwargs=True)
            layer.register_forward_hook(partial(compare_output, stack, number))
    require_close(logits(sliced), expected, "the logits after the last layer")
    for stack in stacks:
        for number, copied in enumerate(order):
            require(calls[stack, number] == len(outputs[stack, copied]), f"layer {number} runs too seldom")


def _is_stack(module, depth):
    return isinstance(module, torch.nn.ModuleList) and len(module) == depth


def _copy(value):
    return value.clone() if torch.is_tensor(value) else value


def _as_tuple(output):
    return output if isinstance(output, tuple | list) else (output,)


def _first_tensor(output):
    return next(value for value in _as_tuple(output) if torch.is_tensor(value))
