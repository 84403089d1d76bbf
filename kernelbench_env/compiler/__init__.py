"""Compiling extensions off the GPU, and the build cache."""
