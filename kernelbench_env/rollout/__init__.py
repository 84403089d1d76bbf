"""From a problem to a scored group: prompts, sampling, and what the trainer gets."""
