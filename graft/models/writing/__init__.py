"""The one writer of model folders."""
