"""Scores models on held-out text and on tasks, and generates text."""
