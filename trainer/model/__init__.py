"""The decoder, as plain functions of its parameters. Each computes in the type of its input."""

from graft.trainer.model.decoder import forward, forward_with_stats
from graft.trainer.model.weights import Params

__all__ = ["Params", "forward", "forward_with_stats"]
