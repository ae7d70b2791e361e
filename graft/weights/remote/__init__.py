"""Reads and writes tensors in buckets."""
