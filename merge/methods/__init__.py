"""The merge methods, by their mergekit names. Other packages add theirs under the entry point `graft.merge_methods`."""

import difflib
from pkgutil import resolve_name

from graft.core.errors import InputError
from graft.merge.methods.method import Combine, Method, Tile, Tiles, per_model

__all__ = ["METHODS", "Combine", "Method", "Tile", "Tiles", "find_method", "per_model"]

METHODS = {
    "passthrough": "linear:Passthrough",
    "linear": "linear:Linear",
    "slerp": "spherical:Slerp",
    "nuslerp": "spherical:NuSlerp",
    "multislerp": "spherical:MultiSlerp",
    "karcher": "karcher:Karcher",
    "model_stock": "model_stock:ModelStock",
    "task_arithmetic": "task_arithmetic:TaskArithmetic",
    "ties": "ties:Ties",
    "breadcrumbs": "ties:Breadcrumbs",
    "breadcrumbs_ties": "ties:BreadcrumbsTies",
    "dare_linear": "dare:DareLinear",
    "dare_ties": "dare:DareTies",
    "della": "della:Della",
    "della_linear": "della:DellaLinear",
    "sce": "sce:Sce",
    "nearswap": "nearswap:NearSwap",
    "arcee_fusion": "arcee_fusion:ArceeFusion",
    "ram": "ram:Ram",
    "ramplus_tl": "ram:RamPlus",
}


def find_method(name: str) -> type[Method]:
    """Imports the method of this name, from graft or from a plugin."""
    if name in METHODS:
        return resolve_name(f"{__name__}.{METHODS[name]}")
    from importlib.metadata import entry_points

    plugins = entry_points(group="graft.merge_methods")
    if name in plugins.names:
        return plugins[name].load()
    known = [*METHODS, *sorted(plugins.names)]
    close = difflib.get_close_matches(name.lower(), known, n=1)
    fix = f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(known)}."
    raise InputError(f"There is no merge method `{name}`.", fix)
