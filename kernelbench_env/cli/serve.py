"""`serve`: feed an Atropos trainer."""

from argparse import Namespace

from kernelbench_env.cli.live import live_view
from kernelbench_env.settings import Config


async def run(args: Namespace, config: Config) -> int:
    from kernelbench_env.env import KernelBenchEnv

    await KernelBenchEnv(config.env, config.servers, view=live_view).env_manager()
    return 0
