"""The taskset `kernelbench-verifiers`. verifiers finds a taskset only as a top-level package."""

from kernelbench_env.integrations.verifiers import ChatHarness, KernelEnv, KernelTaskset

__all__ = ["ChatHarness", "KernelEnv", "KernelTaskset"]
