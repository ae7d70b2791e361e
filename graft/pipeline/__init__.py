"""What a job runs (a training run, merges or a recipe), the report of a recipe, and the configs' JSON Schemas."""
