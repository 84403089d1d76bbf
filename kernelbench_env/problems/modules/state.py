"""A `Model` whose constructor gives it a live module's layers, weights and attributes, one statement for each.

The module's own constructor is of no use: its arguments are not kept, and the module may have been changed since.
"""

import ast
import contextlib
import keyword
from typing import Any

import torch
from torch import nn

from kernelbench_env.problems.modules import tensors
from kernelbench_env.problems.modules.code import ANYTHING, Code, Unwritable, is_torchs

_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"}
_PLAIN = (bool, int, float, str, tuple, list, dict, type(None))
_BLANK = '''
def blank(kind):
    """A layer without its attributes."""
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    return layer
'''


def model_class(module: nn.Module, code: Code) -> str:
    constructor = _Constructor(code)
    arguments, fresh = _rebuilt(module, "self")
    constructor.lines.append("nn.Module.__init__(self)" if arguments is None else f"super().__init__({arguments})")
    constructor.fill("self", module, fresh)
    body = "".join(f"\n        {line}" for line in constructor.lines + constructor.modes("self", module, True))
    return f"class Model({code.value(type(module), 'its class')}):\n    def __init__(self):{body}"


class _Constructor:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._paths: dict[int, str] = {}  # so that what is shared, such as a tied weight, stays shared
        self.lines: list[str] = []

    def fill(self, path: str, module: nn.Module, fresh: nn.Module | None) -> None:
        """Sets whatever differs from `fresh`, which is what the constructor of its torch class has made."""
        self._paths[id(module)] = path
        made = fresh if fresh is not None else nn.Module()
        for name, parameter in module._parameters.items():
            if not self._is_made(parameter, made._parameters, name, path):
                text = self._once(parameter, _at(path, name)) or self._parameter(parameter)
                self._set(path, name, text, "register_parameter", plainly=parameter is not None)
        for name, buffer in module._buffers.items():
            persistent = name not in module._non_persistent_buffers_set
            if (persistent or self._is_read(name)) and not self._is_made(buffer, made._buffers, name, path):
                text = self._once(buffer, _at(path, name)) or self._buffer(buffer, _at(path, name), persistent)
                self.lines.append(f"{path}.register_buffer({name!r}, {text}{', persistent=False' * (not persistent)})")
        for name, child in module._modules.items():
            self._child(path, module, name, child)
        for name, value in vars(module).items():
            if name in vars(made) or name in _BOOKKEEPING:
                if name not in _BOOKKEEPING and _differs(value, vars(made)[name]):
                    self._attribute(path, name, value)
            elif fresh is None or name in self._code.mentioned:
                self._attribute(path, name, value)
            elif not name.startswith("_") and (self._is_read(name) or isinstance(value, int | float)):
                with contextlib.suppress(Unwritable):  # `_verify` will show whether it was needed
                    self._attribute(path, name, value)

    def modes(self, path: str, module: nn.Module, training: bool) -> list[str]:
        lines = [f"{path}.{'train' if module.training else 'eval'}()"] * (module.training != training)
        children = (self.modes(self._paths[id(child)], child, module.training) for child in module.children())
        return lines + [line for each in children for line in each]

    def _child(self, path: str, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None or id(child) in self._paths:
            self._set(path, name, self._paths.get(id(child), "None"), "add_module")
            return
        listed = isinstance(parent, nn.Sequential | nn.ModuleList) and name == str(list(parent._modules).index(name))
        place = f"{path}[{name}]" if listed else _at(path, name)
        arguments, fresh = _rebuilt(child, place)
        kind = self._code.value(type(child), place)
        text = f"{self._code.helper(_BLANK)}({kind})" if arguments is None else f"{kind}({arguments})"
        self._set(path, name, text, "add_module")
        self.fill(place, child, fresh)

    def _attribute(self, path: str, name: str, value: Any) -> None:
        text = self._paths.get(id(value)) or self._code.value(value, _at(path, name))
        if not isinstance(value, _PLAIN):
            self._paths.setdefault(id(value), _at(path, name))
        self._set(path, name, text, "__setattr__")

    def _set(self, path: str, name: str, text: str, method: str, plainly: bool = True) -> None:
        self.lines.append(
            f"{path}.{name} = {text}" if plainly and _is_name(name) else f"{path}.{method}({name!r}, {text})"
        )

    def _is_read(self, name: str) -> bool:
        return bool({name, ANYTHING} & self._code.mentioned)

    def _is_made(self, tensor: torch.Tensor | None, made: dict[str, Any], name: str, path: str) -> bool:
        if tensor is not None:
            _require_ordinary(tensor, _at(path, name))
        if name not in made or id(tensor) in self._paths or _outline(tensor) != _outline(made[name]):
            return False
        self._once(tensor, _at(path, name))
        return True

    def _once(self, tensor: torch.Tensor | None, place: str) -> str | None:
        """None the first time."""
        if tensor is None or id(tensor) in self._paths:
            return self._paths.get(id(tensor), "None")
        self._paths[id(tensor)] = place
        return None

    def _parameter(self, parameter: Any) -> str:
        values = tensors.constant(parameter) or tensors.like([parameter])
        return f"nn.Parameter({values}{', requires_grad=False' * (not parameter.requires_grad)})"

    def _buffer(self, buffer: Any, place: str, persistent: bool) -> str:
        """One that no checkpoint holds must be exact."""
        return (tensors.exactly(buffer) or tensors.like([buffer])) if persistent else self._code.value(buffer, place)


def _rebuilt(module: nn.Module, place: str) -> tuple[str | None, nn.Module | None]:
    """The arguments with which its torch class makes a layer like it, as that class prints them, and such a layer."""
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule) or "_orig_mod" in module._modules:
        raise Unwritable(f"{place} is scripted, traced or compiled. Pass the module that it was made from")
    if module._forward_hooks or module._forward_pre_hooks:
        raise Unwritable(f"{place} has forward hooks, which a kernel would not run. Remove them")
    base: Any = next(kind for kind in type(module).__mro__ if is_torchs(kind) and issubclass(kind, nn.Module))
    dtypes = {each.dtype for each in module.parameters(recurse=False)} - {torch.float32}
    try:
        call: Any = ast.parse(f"_({base.extra_repr(module)})", mode="eval").body
        arguments = list(map(_literal, call.args))
        keywords = {each.arg: _literal(each.value) for each in call.keywords}
        if len(dtypes) == 1 and base is not nn.Module:
            keywords["dtype"] = dtypes.pop()
        with torch.device("meta"):
            fresh = base(*arguments, **keywords)
    except Exception:  # it prints something other than its arguments
        return None, None
    return ", ".join([*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]), fresh


def _literal(node: ast.expr) -> Any:
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)  # as in `padding=same`


def _require_ordinary(tensor: torch.Tensor, place: str) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise Unwritable(f"{place} has no values yet")
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        raise Unwritable(f"{place} is not an ordinary dense tensor")


def _outline(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.requires_grad)


def _differs(value: Any, made: Any) -> bool:
    """Lists of anything but numbers are torch's own, such as an RNN's references to its weights."""
    if isinstance(made, list) and not all(isinstance(each, int) for each in made):
        return False
    return isinstance(value, torch.Tensor) or bool(value != made)


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def _at(path: str, name: str) -> str:
    return f"{path}.{name}" if _is_name(name) else f"getattr({path}, {name!r})"
