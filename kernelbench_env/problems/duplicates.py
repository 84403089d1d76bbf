"""Finds problems that compute nearly the same thing, from their text alone. Nothing is executed.

A problem is reduced to the operators that its model uses, and how often. Names that its author chose, sizes, comments
and layout play no part, and `nn.ReLU`, `F.relu` and `x.relu()` are one operator. The order is ignored, so this errs
toward calling two problems alike.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from kernelbench_env.problem import Problem
from kernelbench_env.problems.files import parsed

# The share of two problems' operators that both have must be above this. Up to four operators, all must match.
_ALIKE = 0.8

_SYMBOLS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"}
_SYNONYMS = {"mm": "matmul", "clip": "clamp", "amax": "max", "amin": "min", "concat": "cat", "multiply": "mul"}
_SYNONYMS |= {"subtract": "sub", "divide": "div", "t": "transpose", "permute": "transpose"}
# These make weights, hold layers or describe shapes.
_NO_WORK = {
    *("parameter", "registerbuffer", "sequential", "modulelist", "append", "init", "identity"),
    *("tensor", "randn", "rand", "ones", "zeros", "empty", "full", "to", "float", "clone", "detach"),
    *("size", "dim", "view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"),
}
_MAKE_INPUTS = ("get_inputs", "get_init_inputs", "get_workloads")
_ARITHMETIC = (ast.BinOp, ast.AugAssign)
_NOT_ENTERED = {ast.Name, ast.Constant, ast.MatchSingleton, ast.Assert, ast.Raise, int, str, type(None)}

Operators = frozenset[tuple[str, int]]
"""Each with a number for every use, so that sets can be compared by their overlap."""


class Originals:
    """Problems to compare others with. A look-up visits only those that share one of its rarest operators."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        self._by_source: dict[str, Problem | None] = {problem.source: problem for problem in self.problems}
        self._by_operators = {_operators(parsed(problem.shown)): problem for problem in self.problems}
        self._having: defaultdict[tuple[str, int], list[Operators]] = defaultdict(list)
        for operators in self._by_operators:
            for operator in operators:
                self._having[operator].append(operators)

    def of(self, problem: Problem) -> Problem | None:
        """One that the problem is, or nearly duplicates."""
        if problem.source in self._by_source:
            return self._by_source[problem.source]
        return self._nearest(_operators(parsed(problem.shown)))

    def compare_ahead(self, source: str, module: ast.Module) -> None:
        """Saves `of` from parsing a source that its caller has just parsed."""
        if source not in self._by_source:
            self._by_source[source] = self._nearest(_operators(module))

    def _nearest(self, ours: Operators) -> Problem | None:
        lists = sorted((self._having.get(operator, []) for operator in ours), key=len)
        # One that is alike lacks under a fifth of our operators, so it has at least one of any more than that.
        candidates = (theirs for having in lists[: round(len(ours) * (1 - _ALIKE)) + 1] for theirs in having)
        shares = {theirs: len(ours & theirs) / len(ours | theirs) for theirs in candidates}
        nearest = max(shares, key=shares.__getitem__, default=None)
        return self._by_operators[nearest] if nearest and shares[nearest] > _ALIKE else None


def _operators(module: ast.Module) -> Operators:
    imported: dict[str, str] = {}
    attributes: set[str] = set()
    methods: set[str] = set()
    calls: list[ast.expr] = []
    found: list[str] = []
    # Arithmetic counts only where it may be on tensors. Elsewhere it is on sizes, which a copy may have changed.
    scopes = [([each for each in _of_the_model(module) if not isinstance(each, ast.Assign)], False)]
    for statements, on_tensors in scopes:
        nodes: list[Any] = list(statements)
        for node in nodes:  # both lists grow as they are read, which is several times quicker than an ast.NodeVisitor
            if (kind := type(node)) in _NOT_ENTERED:
                continue
            if kind is list:
                nodes += node
            elif kind is ast.Attribute:
                if type(node.ctx) is ast.Store:
                    attributes.add(node.attr)
                nodes.append(node.value)
            elif kind is ast.FunctionDef:
                methods.add(node.name)
                scopes.append((node.body, node.name != "__init__"))
            elif kind is ast.alias:
                imported[node.asname or node.name.partition(".")[0]] = node.name.rpartition(".")[2]
            else:
                if kind is ast.Call:
                    calls.append(node.func)
                elif on_tensors and kind in _ARITHMETIC and type(node.op) in _SYMBOLS and not _is_number(node):
                    found.append(_SYMBOLS[type(node.op)])
                nodes += vars(node).values()
    for called in calls:
        name = _library_name(called, imported, attributes, methods).replace("_", "").lower()
        if name and name not in _NO_WORK:
            found.append(_SYNONYMS.get(name, name))
    return frozenset((name, use) for name, count in Counter(found).items() for use in range(count))


def _of_the_model(module: ast.Module) -> list[ast.stmt]:
    """Without the functions that make inputs, and those that only they call."""
    functions = [each for each in module.body if isinstance(each, ast.FunctionDef)]
    helpers = {each.name: each for each in functions if each.name not in _MAKE_INPUTS}
    kept = [each for each in module.body if not isinstance(each, ast.FunctionDef)]
    for statement in kept:  # which grows
        if helpers:
            names = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
            kept += [helpers.pop(name) for name in names if name in helpers]
    return kept


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.left, ast.Constant) and isinstance(node.right, ast.Constant)


def _library_name(called: ast.expr, imported: dict[str, str], attributes: set[str], methods: set[str]) -> str:
    """Empty for what the author defined. A layer counts where it is made, and a helper by what is in it."""
    if isinstance(called, ast.Name):
        return imported.get(called.id, "")
    if not isinstance(called, ast.Attribute):
        return ""
    root = called.value
    while isinstance(root, ast.Attribute):
        if root.attr == "init":  # torch.nn.init only fills weights
            return ""
        root = root.value
    owner = root.id if isinstance(root, ast.Name) else ""
    if owner in imported:
        return "" if imported[owner] == "init" else called.attr
    is_own = called.attr in methods or (called.attr in attributes and owner == "self")
    return "" if is_own else called.attr
