"""The Python API, and the adapters that give other trainers the same prompts and rewards."""
