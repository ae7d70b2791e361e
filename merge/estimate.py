"""What a merge will read, hold and write."""

import psutil
from upath import UPath

from graft.core.storage import Json, free_bytes
from graft.merge.config import MergeConfig
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tiling import choose_resources, max_passes
from graft.merge.plan import MergePlan
from graft.weights.remote.scratch import scratch_bytes


def estimate(blueprint: MergePlan, config: MergeConfig, out: UPath, cores: int) -> Json:
    plans, donors = blueprint.plans, blueprint.donors
    memory = max(choose_resources(plan, config.memory, cores, out).bytes for plan in plans)
    is_remote = [bool(model.weights.remote_bytes) for model in donors.models]
    page_cache, scratch = psutil.virtual_memory().available - memory, scratch_bytes()

    def bytes_to_read(plan: TensorPlan) -> int:
        """A tensor's passes run back to back, so they share one read if its copies fit a cache."""
        remote = sum(source.tensor.nbytes for source in plan.sources if is_remote[source.donor])
        caches = [(plan.input_bytes - remote, page_cache), (remote, scratch)]
        return sum(size if size <= room else size * max_passes(plan) for size, room in caches)

    return {
        "method": config.merge_method,
        "inputs": [
            {"name": name, "pinned": model.pinned, "fingerprint": model.weights.fingerprint}
            for name, model in zip(donors.names, donors.models, strict=True)
        ],
        "tokenizers": [
            {
                "models": [donors.names[member] for member in group.members],
                "tokens": len(group.tokens) - group.tokens.count(None),
                "stops": group.stops,
                "chat_template": _template_number(blueprint, group.chat_template),
            }
            for group in blueprint.tokenizers
        ],
        "tensors": len(plans),
        "parameters": sum(plan.output.size for plan in plans),
        "passes": max(max_passes(plan) for plan in plans),
        "input_bytes": sum(plan.input_bytes for plan in plans),
        "bytes_to_read": sum(map(bytes_to_read, plans)),
        "output_bytes": sum(plan.output.nbytes for plan in plans) + sum(map(len, blueprint.files.values())),
        "free_bytes": free_bytes(out),
        "memory_bytes": memory,
    }


def _template_number(blueprint: MergePlan, template: object) -> int | None:
    """Groups with the same template get the same number."""
    distinct = dict.fromkeys(str(group.chat_template) for group in blueprint.tokenizers if group.chat_template)
    return list(distinct).index(str(template)) + 1 if template else None
