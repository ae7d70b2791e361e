"""Recipes: several commands, checked together and run one after another into one folder."""

from graft.pipeline.recipes.recipe import Recipe, Stage, load_recipe

__all__ = ["Recipe", "Stage", "load_recipe"]
