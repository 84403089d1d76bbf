"""A program in place of a teacher model: it translates a chain of elementwise operators into one C++ loop."""

import ast
import textwrap

from kernelbench_env.problem import Problem

# Each function's C++, given its arguments in order.
_FUNCTIONS = {
    "abs": "fabsf({0})",
    "asinh": "asinhf({0})",
    "atan": "atanf({0})",
    "celu": "{0} > 0 ? {0} : {1} * (expf({0} / {1}) - 1)",
    "clamp": "fminf(fmaxf({0}, {1}), {2})",
    "elu": "{0} > 0 ? {0} : expf({0}) - 1",
    "erf": "erff({0})",
    "exp": "expf({0})",
    "gelu": "0.5f * {0} * (1 + erff({0} * 0.7071068f))",
    "gelu_tanh": "0.5f * {0} * (1 + tanhf(0.7978846f * ({0} + 0.044715f * {0} * {0} * {0})))",
    "hardsigmoid": "fminf(fmaxf({0} + 3, 0), 6) / 6",
    "hardswish": "{0} * fminf(fmaxf({0} + 3, 0), 6) / 6",
    "leaky_relu": "{0} > 0 ? {0} : {1} * {0}",
    "lerp": "{0} + {2} * ({1} - {0})",
    "log1p": "log1pf({0})",
    "logsigmoid": "fminf({0}, 0) - log1pf(expf(-fabsf({0})))",
    "minimum": "fminf({0}, {1})",
    "mish": "{0} * tanhf(log1pf(expf(fminf({0}, 20))))",
    "relu": "fmaxf({0}, 0)",
    "rsqrt": "1 / sqrtf({0})",
    "selu": "1.050701f * ({0} > 0 ? {0} : 1.673263f * (expf({0}) - 1))",
    "sigmoid": "1 / (1 + expf(-{0}))",
    "sign": "copysignf(1, {0})",
    "silu": "{0} / (1 + expf(-{0}))",
    "sin": "sinf({0})",
    "softplus": "fmaxf({0}, 0) + log1pf(expf(-fabsf({0})))",
    "softshrink": "{0} - fminf(fmaxf({0}, -{1}), {1})",
    "softsign": "{0} / (1 + fabsf({0}))",
    "sqrt": "sqrtf({0})",
    "square": "powf({0}, 2)",
    "tanh": "tanhf({0})",
    "tanhshrink": "{0} - tanhf({0})",
}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_ANSWER = '''```python
import torch
import torch.nn as nn
from torch.utils.cpp_extension import load_inline

source = """
torch::Tensor fused({parameters}) {{
  auto out = torch::empty_like(x);
  float *y = out.data_ptr<float>(), {pointers};
  long n = x.numel(){sizes};
  for (long i = 0; i < n; i++) {{
{steps}
    y[i] = v;
  }}
  return out;
}}
"""
ext = load_inline("fused", source, functions="fused", extra_cflags=["-O2"])


class ModelNew(nn.Module):
{constructor}    def forward(self, {inputs}):
        return ext.fused({arguments})
```'''


class _Unknown(Exception):
    pass


def steps(problem: Problem) -> list[str]:
    """The C++ of each step of a generated problem, or nothing unless all of them are elementwise."""
    try:
        return [f"v = {_expression(line.value)};" for line in _methods(problem)["forward"].body]
    except _Unknown:
        return []


def answer(problem: Problem) -> str:
    methods = _methods(problem)
    forward, constructor = methods["forward"], methods.get("__init__")
    made = {line.targets[0].attr: ast.unparse(line.value) for line in constructor.body[1:]} if constructor else {}
    sizes, lines = "", ["float v = x_[i];", *steps(problem)]
    if any(", 1" in text for text in made.values()):  # one weight for each channel
        sizes, lines = ", count = x.size(1), inner = x.stride(1)", ["long c = i / inner % count;", *lines]
    elif made:
        sizes, lines = ", count = x.size(-1)", ["long c = i % count;", *lines]
    inputs = [argument.arg for argument in forward.args.args[1:]]
    return _ANSWER.format(
        parameters=", ".join(f"torch::Tensor {name}" for name in (*inputs, *made)),
        pointers=", ".join(f"*{name}_ = {name}.data_ptr<float>()" for name in (*inputs, *made)),
        sizes=sizes,
        steps=textwrap.indent("\n".join(lines), "    "),
        constructor=textwrap.indent(ast.unparse(constructor), "    ") + "\n\n" if constructor else "",
        inputs=", ".join(inputs),
        arguments=", ".join([*inputs, *(f"self.{name}" for name in made)]),
    )


def _methods(problem: Problem) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in ast.walk(ast.parse(problem.source)) if isinstance(node, ast.FunctionDef)}


def _expression(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name):
            return "v" if name == "x" else f"{name}_[i]"
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return f"{name}_[c]"
        case ast.Constant(value=int() | float() as number):
            return f"{number}f" if isinstance(number, float) else str(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return f"-{_operand(operand)}"
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            return f"{_operand(left)} {_OPERATORS[type(operator)]} {_operand(right)}"
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=given, keywords=named) if name in _FUNCTIONS:
            if any(keyword.arg == "approximate" for keyword in named):
                name, named = "gelu_tanh", []
            receiver = [] if ast.unparse(owner) in ("torch", "F") else [owner]
            write = _expression if _FUNCTIONS[name].count("({0})") == _FUNCTIONS[name].count("{0}") else _operand
            return _FUNCTIONS[name].format(*map(write, [*receiver, *given, *(keyword.value for keyword in named)]))
    raise _Unknown


def _operand(node: ast.expr) -> str:
    """In brackets, unless it is one value or one call."""
    text = _expression(node)
    outside, depth = "", 0
    for character in text:
        depth += (character == "(") - (character == ")")
        outside += character * (depth == 0)
    return f"({text})" if " " in outside else text
