from graft.weights.writer import DEFAULT_SHARD_SIZE  # noqa: F401
