"""Recipes: several commands, checked together and run in order into one folder."""

from graft.pipeline.recipes.loading import load_recipe
from graft.pipeline.recipes.recipe import Recipe

__all__ = ["Recipe", "load_recipe"]
