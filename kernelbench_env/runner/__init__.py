"""UNTRUSTED. Code that runs in a submission's process, where the submission can change any of it."""
