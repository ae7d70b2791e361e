from graft.core.storage import is_pattern, matches  # noqa: F401
