"""Extracts the difference between a model and its base as a LoRA adapter."""
