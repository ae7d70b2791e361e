from graft.core.corpus import BLOCK_BYTES, open_stream  # noqa: F401
