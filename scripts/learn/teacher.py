"""A program in place of a teacher model: it translates a chain of elementwise operators into one C++ loop."""

import ast
import textwrap

from kernelbench_env.problem import Problem

# Each function of its arguments, in order. But for `if`, these read the same in Python and C++.
_FUNCTIONS = {name: f"{name}({{0}})" for name in ("asinh", "atan", "erf", "exp", "log1p", "sin", "sqrt", "tanh")} | {
    "abs": "fabs({0})",
    "celu": "{0} if {0} > 0 else {1} * expm1({0} / {1})",
    "clamp": "fmin(fmax({0}, {1}), {2})",
    "elu": "{0} if {0} > 0 else expm1({0})",
    "gelu": "{0} * (1 + erf({0} * 0.7071068)) / 2",
    "gelu_tanh": "{0} * (1 + tanh(0.7978846 * ({0} + 0.044715 * pow({0}, 3)))) / 2",
    "hardsigmoid": "fmin(fmax({0} + 3, 0), 6) / 6",
    "hardswish": "{0} * fmin(fmax({0} + 3, 0), 6) / 6",
    "leaky_relu": "{0} if {0} > 0 else {1} * {0}",
    "lerp": "{0} + {2} * ({1} - {0})",
    "logsigmoid": "-log1p(exp(-{0}))",
    "minimum": "fmin({0}, {1})",
    "mish": "{0} * tanh(log1p(exp({0})))",
    "relu": "fmax({0}, 0)",
    "rsqrt": "1 / sqrt({0})",
    "selu": "1.050701 * {0} if {0} > 0 else 1.758099 * expm1({0})",
    "sigmoid": "1 / (1 + exp(-{0}))",
    "sign": "copysign(1, {0})",
    "silu": "{0} / (1 + exp(-{0}))",
    "softplus": "log1p(exp({0}))",
    "softshrink": "{0} - fmin(fmax({0}, -{1}), {1})",
    "softsign": "{0} / (1 + fabs({0}))",
    "square": "pow({0}, 2)",
    "tanhshrink": "{0} - tanh({0})",
}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
# Terse, since on a CPU every token costs time.
_ANSWER = '''```python
import torch
from torch import nn
from torch.utils.cpp_extension import load_inline
class ModelNew(nn.Module):
{constructor}    def forward(self, {inputs}):
        return ext.f({arguments})
ext = load_inline("k", """
using T = at::Tensor;
float* p(T& t) {{ return (float*)t.data_ptr(); }}
T f({parameters}) {{
  T out = empty_like(in);
  for (long i = 0; i < in.numel(); i++) {{
{steps}
    p(out)[i] = x;
  }}
  return out;
}}""", functions="f", extra_cflags=["-O2"])
```'''


class _Unknown(Exception):
    pass


def steps(problem: Problem) -> list[str]:
    """The C++ of each step of a generated problem, or nothing unless all of them are elementwise."""
    try:
        return [f"x = {_cpp(_expression(line.value))};" for line in _methods(problem)["forward"].body]
    except _Unknown:
        return []


def answer(problem: Problem) -> str:
    methods = _methods(problem)
    forward, constructor = methods["forward"], methods.get("__init__")
    made = {line.targets[0].attr: ast.unparse(line.value) for line in constructor.body[1:]} if constructor else {}
    lines = ["double x = p(in)[i];", *steps(problem)]
    if any(", 1" in text for text in made.values()):  # one weight for each channel
        lines.insert(0, "long c = i / in.stride(1) % in.size(1);")
    elif made:
        lines.insert(0, "long c = i % in.size(-1);")
    inputs = [argument.arg for argument in forward.args.args[1:]]
    return _ANSWER.format(
        parameters=", ".join(f"T {name}" for name in ("in", *inputs[1:], *made)),
        steps=textwrap.indent("\n".join(lines), "    "),
        constructor=textwrap.indent(ast.unparse(constructor), "    ") + "\n" if constructor else "",
        inputs=", ".join(inputs),
        arguments=", ".join([*inputs, *(f"self.{name}" for name in made)]),
    )


def _methods(problem: Problem) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in ast.walk(ast.parse(problem.source)) if isinstance(node, ast.FunctionDef)}


def _expression(node: ast.expr) -> str:
    """Of one element, in brackets."""
    match node:
        case ast.Name(id=name):
            return "x" if name == "x" else f"p({name})[i]"
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return f"p({name})[c]"
        case ast.Constant(value=int() | float() as number):
            return str(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return f"(-{_expression(operand)})"
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            return f"({_expression(left)} {_OPERATORS[type(operator)]} {_expression(right)})"
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=given, keywords=named) if name in _FUNCTIONS:
            if any(keyword.arg == "approximate" for keyword in named):
                name, named = "gelu_tanh", []
            receiver = [] if ast.unparse(owner) in ("torch", "F") else [owner]
            arguments = [*receiver, *given, *(keyword.value for keyword in named)]
            return f"({_FUNCTIONS[name].format(*map(_expression, arguments))})"
    raise _Unknown


def _cpp(expression: str) -> str:
    """Without needless brackets."""
    if isinstance(node := ast.parse(expression, mode="eval").body, ast.IfExp):
        return f"{ast.unparse(node.test)} ? {ast.unparse(node.body)} : {ast.unparse(node.orelse)}"
    return ast.unparse(node)
