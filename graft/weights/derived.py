from graft.weights.reader import Derived, float_rows  # noqa: F401
