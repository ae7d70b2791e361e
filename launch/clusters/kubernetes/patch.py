"""A user's patch for a pod template. It is merged as `kubectl patch` does it by default, by a strategic merge."""

from typing import Any

from graft.core.storage import Json

RAY_CONTAINER, INSTALL_CONTAINER = "ray", "install"

# The lists whose items are merged, and the key that identifies an item. Any other list is replaced.
_MERGE_KEYS = {
    **dict.fromkeys(["containers", "initContainers", "env", "volumes", "imagePullSecrets", "resourceClaims"], "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "hostAliases": "ip",
}
_OWN_RESOURCES = {"cpu", "memory", "ephemeral-storage", "nvidia.com/gpu", "google.com/tpu"}


def apply_patch(original: Any, patch: Any, field: str = "") -> Any:
    """Returns `original` with the patch merged in. A null removes a key. New items go to the end of a list."""
    if isinstance(patch, dict):
        merged = dict(original) if isinstance(original, dict) else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = apply_patch(merged.get(key), value, key)
        return merged
    if isinstance(patch, list) and field in _MERGE_KEYS:
        key = _MERGE_KEYS[field]
        items = {item[key]: item for item in original or []}
        for item in patch:
            items[item[key]] = apply_patch(items.get(item[key]), item)
        return list(items.values())
    return patch


def check_patch(patch: Json) -> Json:
    """Returns the patch. Raises ValueError for one that the API server would accept, but whose pods could not work."""
    if unknown := patch.keys() - {"metadata", "spec"}:
        raise ValueError(f"A pod template has `metadata` and `spec`. Move `{min(unknown)}` under one of them")
    if not all(isinstance(part, dict) for part in patch.values()):
        raise ValueError("Give `metadata` and `spec` as mappings")
    _refuse_directives(patch)
    _check_lists(patch.get("spec", {}))
    for field, own in (("containers", RAY_CONTAINER), ("initContainers", INSTALL_CONTAINER)):
        for container in patch.get("spec", {}).get(field, []):
            if container["name"] != own and not container.get("image"):
                raise ValueError(f"Give `{container['name']}` an `image`, or write `name: {own}` to change graft's own")
            if container["name"] == RAY_CONTAINER and (taken := _resource_names(container) & _OWN_RESOURCES):
                raise ValueError(f"Remove the resource `{min(taken)}`: the cluster file has a key for it")
    return patch


def _refuse_directives(value: Any) -> None:
    for field, inner in value.items() if isinstance(value, dict) else ():
        if str(field).startswith("$"):
            raise ValueError(f"Remove `{field}`: a patch takes no directives")
        for item in inner if isinstance(inner, list) else [inner]:
            _refuse_directives(item)


def _check_lists(fields: Json) -> None:
    """Checks the merged lists of a pod's spec, and of their items. Elsewhere, `env` may be the name of a label."""
    for field in sorted(fields.keys() & _MERGE_KEYS.keys()):
        items, key = fields[field], _MERGE_KEYS[field]
        if not (isinstance(items, list) and all(_has_key(item, key) for item in items)):
            raise ValueError(f"Give `{field}` as a list in which each item has a `{key}`")
        for item in items:
            _check_lists(item)


def _has_key(item: Any, key: str) -> bool:
    return isinstance(item, dict) and isinstance(item.get(key), str | int)


def _resource_names(container: Json) -> set[str]:
    resources = container.get("resources", {})
    if not isinstance(resources, dict):
        return _OWN_RESOURCES
    amounts = [resources.get(kind, {}) for kind in ("requests", "limits")]
    return {name for each in amounts for name in (each if isinstance(each, dict) else _OWN_RESOURCES)}
