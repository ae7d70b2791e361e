"""Plans how a run is spread over its chips, and whether it fits."""
