"""How many disguised copies of held-out problems are dropped from training, and how many unrelated problems are.

python -m scripts.benchmark duplicates --held-out 1,2,3 --problems all --dataset hkust-nlp/drkernel-rl-data
"""

import argparse
import ast
import random

from kernelbench_env.config import ScoringSettings
from kernelbench_env.problem import Problem
from kernelbench_env.problems import DEFAULT_DATASET, load_problems
from kernelbench_env.problems.duplicates import Originals

KEPT = {"self", "Model", "forward", "__init__", "get_inputs", "get_init_inputs"}


def disguised(source: str, seed: int) -> str:
    """With new names for all that it defines and for torch's modules, other sizes, another order and no comments."""
    choose, module = random.Random(seed), ast.parse(source)
    nodes = list(ast.walk(module))
    variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    variables |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    members = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    members |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    aliases = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)} - {"torch"}
    old = sorted((variables | members | aliases) - KEPT)
    names = {name: f"v{number}" for name, number in zip(old, choose.sample(range(10**6), len(old)), strict=True)}

    for node in nodes:
        match node:
            case ast.Name(id=name):
                node.id = names.get(name, name)
            case ast.arg(arg=name):
                node.arg, node.annotation = names.get(name, name), None
            case ast.alias(name=name, asname=alias) if "." not in (alias or name):
                node.asname = names.get(alias or name, alias)
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in members:
                node.attr = names.get(name, name)
            case ast.Constant(value=int(size)) if size > 8:
                node.value = choose.randint(9, 2 * size)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                node.name = names.get(name, name)
                if ast.get_docstring(node) is not None:
                    node.body = node.body[1:] or [ast.Pass()]
    module.body.sort(key=lambda node: (not isinstance(node, ast.Import | ast.ImportFrom), type(node) is not ast.Assign))
    return ast.unparse(module)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--held-out", default="1,2,3")
    parser.add_argument("--eval-dataset", default=DEFAULT_DATASET)
    parser.add_argument("--problems", default="generated/0-9999")
    parser.add_argument("--seed", type=int, default=0)


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    held_out = load_problems(arguments.held_out, arguments.eval_dataset)
    originals = Originals(held_out)

    copies = [Problem(id=p.id, name="copy", source=disguised(p.source, arguments.seed)) for p in held_out]
    missed = [copy.id for copy in copies if not originals.of(copy)]
    print(f"Dropped {len(copies) - len(missed)} of {len(copies)} copies. Missed: {', '.join(missed) or 'none'}.")
    others = load_problems(arguments.problems, arguments.dataset)
    dropped = [(problem, original) for problem in others if (original := originals.of(problem))]
    for problem, original in dropped:
        print(f"  {problem.id} {problem.name}: like {original.id} {original.name}")
    print(f"Dropped {len(dropped)} of {len(others)} other problems ({len(dropped) / len(others):.1%}).")
