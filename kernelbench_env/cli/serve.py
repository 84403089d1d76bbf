"""`serve`: feed an Atropos trainer."""

from argparse import Namespace
from typing import TYPE_CHECKING

from kernelbench_env.cli.live import live_view
from kernelbench_env.settings import Config

if TYPE_CHECKING:
    from kernelbench_env.env import KernelBenchEnv


async def run(args: Namespace, config: Config) -> int:
    await make_environment(args, config).env_manager()
    return 0


def make_environment(args: Namespace, config: Config) -> "KernelBenchEnv":
    """Of the class whose `cli` was called, with the arguments that Atropos would give it."""
    from kernelbench_env.env import KernelBenchEnv

    kind: type[KernelBenchEnv] = args.environment or KernelBenchEnv
    environment = kind(config=config.env, server_configs=config.servers, slurm=False, testing=False)
    environment.view = live_view
    return environment
