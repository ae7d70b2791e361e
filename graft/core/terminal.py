from graft.core.progress import Display, Lines, amount  # noqa: F401
