"""Generates graft/models/conversions.json from transformers, which needs torch to build its models.

Usage: HF_HUB_OFFLINE=1 .oracles/bin/python tests/models/conversions_oracle.py > graft/models/conversions.json
"""

import hashlib
import json
from pathlib import Path

SOURCES = ("conversion_mapping.py", "core_model_loading.py", "models/auto/modeling_auto.py")


def source_digest(package):
    """Identifies the files of transformers that decide the table."""
    return hashlib.sha256(b"".join((package / name).read_bytes() for name in SOURCES)).hexdigest()


def form_of(transform):
    """Says how a stored tensor relates to the parameter that it is loaded into."""
    operations = [(type(operation).__name__, vars(operation)) for operation in getattr(transform, "operations", ())]
    match operations:
        case []:
            return "plain"
        case [("MergeModulelist", {"dim": 0})] if len(transform.source_patterns) == 1:
            return "expert"
        case [("MergeModulelist", {"dim": 0}), ("Concatenate", {"dim": 1})]:
            return "expert"
        case [("Transpose", {"dim0": 1, "dim1": 2, "check_dims": True})]:
            return "either_way"
        case [("Transpose", {"dim0": 1, "dim1": 2})]:
            return "transposed"
    return "other"


def rule_of(transform, scope):
    pattern = transform.compiled_sources.pattern
    if type(transform).__name__ in ("WeightRenaming", "PrefixChange", "WeightConverter"):
        return [pattern, transform.target_patterns[0], form_of(transform), scope]
    return [pattern, None, "other", scope]  # it computes names in code, so its tensors match only those stored alike


def other_modules(model):
    """Names the parts of a multimodal model that are not its text decoder or head."""
    embedding = model.get_input_embeddings()
    holders = [model] if model.base_model is model else [model, model.base_model]
    parts = [part for holder in holders for part in holder.named_children()]
    decoder = (embedding, model.get_output_embeddings())
    names = [name for name, part in parts if not any(inner in decoder for inner in part.modules())]
    if any(part is embedding for _, part in parts):  # the decoder's own parts lie among them
        return []
    return sorted(names + [name for holder in holders for name, _ in holder.named_parameters(recurse=False)])


def describe(model_type, class_name):
    import torch
    import transformers
    from transformers.conversion_mapping import get_model_conversion_mapping

    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model = getattr(transformers, class_name)(config)
    rules = [rule_of(transform, transform.scope_prefix) for transform in get_model_conversion_mapping(model)]
    entry = {"prefix": model.base_model_prefix, "rules": rules}
    if hasattr(config, "text_config"):
        entry |= {"decoder_type": config.text_config.model_type, "other_modules": other_modules(model)}
    return entry


def describe_unbuilt(model_type, class_name):
    """Finds the rules of the model's class and of its base model. Those of inner modules need a built model."""
    import transformers
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping as registered
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    rules = [rule_of(transform, None) for transform in registered(class_name) or registered(model_type) or ()]
    rules += [rule_of(transform, "") for transform in registered(str(MODEL_MAPPING_NAMES.get(model_type))) or ()]
    return {"prefix": getattr(transformers, class_name).base_model_prefix, "rules": rules}


def main():
    import transformers
    from transformers.models.auto import modeling_auto as auto

    transformers.logging.set_verbosity_error()
    classes = auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES | auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    classes |= auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    rules, lines = {}, []
    for model_type, class_name in sorted(classes.items()):
        try:
            entry = describe(model_type, class_name)
        except Exception:  # some types cannot be built from their default config, or need another library
            entry = describe_unbuilt(model_type, class_name)
        entry["rules"] = [rules.setdefault(json.dumps(rule), len(rules)) for rule in entry["rules"]]
        lines.append(f"{json.dumps(model_type)}: {json.dumps(entry)}")
    print(f'{{"source": "{source_digest(Path(transformers.__file__).parent)}",')
    print('"rules": [\n' + ",\n".join(rules) + "\n],")
    print('"model_types": {\n' + ",\n".join(lines) + "\n}}")


if __name__ == "__main__":
    main()
