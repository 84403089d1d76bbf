"""`scorer`: serve this machine's devices over HTTP."""

from argparse import ArgumentParser, Namespace
from importlib import import_module

from kernelbench_env import scorers
from kernelbench_env.errors import InputError
from kernelbench_env.scorers.service.access import TOKEN_VARIABLE, read_token
from kernelbench_env.settings import Config
from kernelbench_env.system import extras


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8400, help="0 takes any free port (default: 8400)")
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"any address but loopback needs {TOKEN_VARIABLE} (default: 127.0.0.1)"
    )
    parser.add_argument("--max-queue", type=int, metavar="N", help="open requests (default: 256 for each device)")
    parser.add_argument("--openenv", action="store_true", help="also serve the environment to OpenEnv, under /openenv")
    parser.add_argument("--kernelgym", action="store_true", help="also serve KernelGYM's routes to its clients")
    parser.add_argument("--mcp", action="store_true", help="also serve the tools to coding agents, at /mcp")


async def run(args: Namespace, config: Config) -> int:
    extras.require("service")
    from kernelbench_env.scorers.service.app import bind, create_app, serve

    adapters = [name for name in ("openenv", "kernelgym", "mcp") if getattr(args, name)]
    mounts = [import_module(f"kernelbench_env.integrations.{name}").mount for name in adapters]

    if args.max_queue is not None and args.max_queue < 1:
        raise InputError("--max-queue: expected a positive number")
    settings, token = config.env.scoring(), read_token()
    if "://" in settings.scorer:  # the trainer's config, which names this very service
        settings.scorer = "local"
    with bind(args.host, args.port, token) as listener:
        async with scorers.open_scorer(settings) as scorer:
            app = create_app(
                scorer,
                settings,
                token=token,
                max_queue=args.max_queue,
                add_routes=lambda app: [mount(app, scorer, config) for mount in mounts],
            )
            await serve(app, listener)
    return 0
