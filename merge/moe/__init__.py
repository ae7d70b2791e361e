"""Builds a mixture of experts from dense models, as mergekit-moe does."""
