"""Writes a model as other programs load it."""
