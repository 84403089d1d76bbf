"""The program that `train` starts to train a LoRA adapter: batches from the Atropos API in, adapters to vLLM out.

Only `__main__` and `objective` import torch when they load, so `train` can check the rest before anything starts.
"""
