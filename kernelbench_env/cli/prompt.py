"""`prompt`: print what the model is asked. No scorer is started, so any language works on any machine."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace

from kernelbench_env.cli.terminal import printable
from kernelbench_env.engine.devices import visible_gpus
from kernelbench_env.languages import language_for
from kernelbench_env.problems import load_problem
from kernelbench_env.problems.dataset import is_corpus_row
from kernelbench_env.rollout.context import Context
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.settings import Config, EnvSettings
from kernelbench_env.system.hardware import describe_device, example_device
from kernelbench_env.verdict import DeviceInfo

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("problem", metavar="PROBLEM", help="LEVEL/ID, starter/NAME, or a file in KernelBench's format")
    parser.add_argument("--json", action="store_true", help="print the chat messages as JSON")


async def run(args: Namespace, config: Config) -> int:
    env = config.env
    problem = load_problem(args.problem, env.dataset)
    if is_corpus_row(problem) and env.min_reference_ms:
        logger.info("%s is shown at its own sizes. Training and `score` may grow it.", problem.id)
    prompts = Prompts(env, _device(env), env.prompts, env.upstream_prompt)
    messages = Context(env, prompts, None, None).first(problem).messages
    text = json.dumps(messages) if args.json else "\n\n".join(message["content"] for message in messages)
    print(printable(text) if sys.stdout.isatty() else text)
    return 0


def _device(env: EnvSettings) -> DeviceInfo:
    """This machine's own, where a scorer here would use it."""
    local = env.scorer == "local"
    gpus = [gpu.label for gpu in visible_gpus()] if local else []
    language = language_for(env, env.devices != "cpu" and (bool(gpus) or not local or env.devices != "auto"))
    if local and language.device == "cpu":
        return describe_device(language.name, None)
    if chosen := [n for n, label in enumerate(gpus) if env.devices == "auto" or label in env.devices.split(",")]:
        return describe_device(language.name, chosen[0])
    example = example_device(language.name, language.device == "cuda")
    logger.info("The device, %s, is an example. A run names the one that it scores on.", example.name)
    return example
