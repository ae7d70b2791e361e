"""Finding what is wrong with a model, and mending it."""
