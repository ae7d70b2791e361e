"""The meshes that a model can run on, from the cheapest to the most costly."""

import math
from itertools import product

from graft.core.errors import InputError
from graft.models.architecture import Architecture
from graft.trainer.config import TrainConfig
from graft.trainer.topology import Topology

Mesh = dict[str, int]

LONG_SEQUENCE = 8192  # up to this length, only the config can ask for `context`
MIN_CONTEXT_TOKENS = 1024  # of a sequence, on each device


def list_meshes(config: TrainConfig, arch: Architecture, topology: Topology) -> list[Mesh]:
    """Lists the meshes that agree with the config, the model and the hardware, best first."""
    wanted, devices = config.mesh, topology.devices
    inner_sizes = product(*(_sizes(axis, config, arch, devices) for axis in ("expert", "context", "tensor")))
    meshes = []
    for (expert, context, tensor), groups in product(inner_sizes, divisors(topology.nodes)):
        inner = expert * context * tensor
        # Every matrix has a hidden axis, so a mesh that divides hidden_size can shard them all.
        most_fsdp = math.gcd(devices // ((wanted.data or topology.slices * groups) * inner), arch.hidden_size // inner)
        fsdp = wanted.fsdp or most_fsdp or 1
        data = wanted.data or devices // (fsdp * inner)
        mesh = {"data": data, "fsdp": fsdp, "expert": expert, "context": context, "tensor": tensor}
        is_whole = data * fsdp * inner == devices and data % topology.slices == 0
        if is_whole and mesh not in meshes and _divides_model(mesh, config, arch):
            meshes.append(mesh)
    if not meshes:
        raise InputError(
            f"The mesh {wanted.model_dump(exclude_none=True)} does not fit {devices} devices and this model.",
            f"Remove `mesh`, or make its sizes multiply to {devices}, with {_rules(config, arch, topology)}.",
        )

    def cost(mesh: Mesh) -> tuple[int, ...]:
        nodes_in_copy = topology.nodes // math.gcd(mesh["data"], topology.nodes)
        return nodes_in_copy, mesh["context"] > 1, mesh["tensor"], mesh["expert"], mesh["context"]

    return sorted(meshes, key=cost)


def batch_shards(mesh: Mesh) -> int:
    """Counts the devices that take different sequences."""
    return mesh["data"] * mesh["fsdp"] * mesh["expert"]


def state_shards(mesh: Mesh) -> int:
    """Counts the devices that share one copy of the weights and of the optimizer's state."""
    return math.prod(mesh.values()) // mesh["data"]


def crosses_nodes(mesh: Mesh, topology: Topology) -> bool:
    """Whether one copy of the weights spans several GPU nodes, so that every layer is gathered over slow links."""
    return mesh["data"] % topology.nodes != 0


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _sizes(axis: str, config: TrainConfig, arch: Architecture, devices: int) -> list[int]:
    if size := getattr(config.mesh, axis):
        return [size]
    if axis == "context":
        length = config.sequence_length
        return [n for n in divisors(devices) if n == 1 or (length > LONG_SEQUENCE and length >= n * MIN_CONTEXT_TOKENS)]
    return divisors(math.gcd(devices, _num_experts(arch) if axis == "expert" else _tensor_limit(arch)))


def _divides_model(mesh: Mesh, config: TrainConfig, arch: Architecture) -> bool:
    context, tensor = mesh["context"], mesh["tensor"]
    chunks = tensor if context == 1 else context * math.lcm(2, tensor)  # each device takes an early and a late one
    return (
        arch.hidden_size % state_shards(mesh) == 0
        and _tensor_limit(arch) % tensor == 0
        and _num_experts(arch) % mesh["expert"] == 0
        and config.sequence_length % chunks == 0
        and _delta_net_heads(arch) % (context * tensor) == 0
    )


def _rules(config: TrainConfig, arch: Architecture, topology: Topology) -> str:
    rules = [
        f"`data` a multiple of {topology.slices}",
        f"the product of the others a divisor of hidden_size, {arch.hidden_size}",
        f"`tensor` a divisor of the {_key_value_heads(arch)} key-value heads, intermediate_size and sequence_length",
    ]
    if config.mesh.expert:
        experts = _num_experts(arch)
        rules.append(f"`expert` a divisor of the {experts} experts" if experts > 1 else "no `expert` for a dense model")
    if config.mesh.context:
        rules.append("2 x `context` x `tensor` a divisor of sequence_length")
    if heads := _delta_net_heads(arch):
        rules.append(f"`context` x `tensor` a divisor of the delta net's {heads} key heads")
    return ", ".join(rules[:-1]) + f", and {rules[-1]}"


def _key_value_heads(arch: Architecture) -> int:
    return math.gcd(*(attention.num_kv_heads for attention in arch.attentions))


def _tensor_limit(arch: Architecture) -> int:
    """Returns the number that `tensor` must divide."""
    mlp_sizes = [mlp.intermediate_size for mlp in arch.mlps] + [each.intermediate_size for each in arch.expert_blocks]
    shared_sizes = [experts.shared_size for experts in arch.expert_blocks]
    return math.gcd(_key_value_heads(arch), *mlp_sizes, *shared_sizes)


def _num_experts(arch: Architecture) -> int:
    return math.gcd(*(experts.num_experts for experts in arch.expert_blocks)) or 1


def _delta_net_heads(arch: Architecture) -> int:
    """Returns 0 for a model with no delta net. Its state runs along the sequence, so devices share out its heads."""
    return math.gcd(*(net.num_key_heads for net in arch.delta_nets))
