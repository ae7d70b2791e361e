"""Recipes of several commands, and their report."""
