"""What an exported module holds besides its problem and its kernel. This file is copied there, and never imported.

`ModelNew` is the original, so it owns the weights. The kernel's model is kept outside its `state_dict`, is built at the
first call that it was checked for, and is built again whenever the weights are other tensors than it was given.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import re
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from kernelbench_env.harness.device import init_arguments
from kernelbench_env.harness.signature import signature
from kernelbench_env.harness.workloads import workloads_of
from kernelbench_env.runs.modules.facts import CHECKED, KERNEL, PROBLEM
from kernelbench_env.runs.modules.rehearsal import placed, tie

_DTYPE = getattr(torch, CHECKED["dtype"])
_PLAIN = (bool, int, float, str, type(None))
_TENSOR = b""  # its place among a call's other arguments
_SAMPLES = 256
# Operators and modules have one namespace each, and this file may be imported twice.
_NAMES = (f"{CHECKED['name']}_{number}" for number in itertools.count())
_NAME = next(name for name in _NAMES if f"{name}_problem" not in sys.modules)


def _imported(part: str, source: str, names: dict[str, Any]) -> Any:
    """With globals of its own, as when it was graded. Triton reads its source from the line cache."""
    module = sys.modules[f"{_NAME}_{part}"] = types.ModuleType(f"{_NAME}_{part}")
    vars(module).update({name: value for name, value in names.items() if not name.startswith("__")}, __file__=__file__)
    file = f"<{module.__name__}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    with torch.random.fork_rng([]):
        exec(compile(source, file, "exec"), vars(module))
    return module


_problem = _imported("problem", PROBLEM, {})
Model: Any = _problem.Model
_PARAMETERS = [
    (each.name, each.default)
    for each in list(inspect.signature(Model.forward).parameters.values())[1:]
    if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
]
_instances: "weakref.WeakValueDictionary[int, ModelNew]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class ModelNew(Model):
    """The original, which runs the kernel in place of its `forward` on the calls that were checked."""

    _checked_inputs: frozenset[str] = frozenset()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._constructor_arguments = args, kwargs
        self._checked_layout = _layout(self, _weights(self), cast=True)
        self._checked_frozen = [not each.requires_grad for each in _weights(self).values()]
        if torch.get_default_dtype() in (torch.float32, _DTYPE):
            self._checked_inputs = frozenset(_checked_signatures().get(_constructed(args, kwargs), ()))
        self._checked_outlines = [_outline_in(each) for each in sorted(self._checked_inputs)]
        self._checked_gradients = _differentiated()
        self._register_for_operators()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs, weights = _positional(args, kwargs), _weights(self)
        if inputs is None or not self._may_use_kernel(inputs, weights):
            return super().forward(*args, **kwargs)
        call = self._call_as_operator if torch.compiler.is_compiling() else self._call_eagerly
        return call(inputs, list(weights.values()))

    def uses_kernel(self, *args: Any, **kwargs: Any) -> bool:
        """Whether this call would run the kernel, and not the original."""
        inputs, weights = _positional(args, kwargs), _weights(self)
        if inputs is None or not self._may_use_kernel(inputs, weights):
            return False
        return self._as_checked(inputs, [*_tensors(inputs), *weights.values()]) is not None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kernel_in_use": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register_for_operators()

    def _register_for_operators(self) -> None:
        """The handle is a tensor, so that one compiled graph serves every instance."""
        self._kernel_in_use: _Kernel | None = None
        _instances[handle := next(_handles)] = self
        self._operator_handle = torch.tensor(handle, device="cpu")

    def _may_use_kernel(self, inputs: list[Any], weights: dict[str, torch.Tensor]) -> bool:
        """All that `torch.compile` can know while it traces, apart from shapes."""
        if not self._checked_inputs or self.training not in CHECKED["training"]:
            return False
        tensors = _tensors(inputs)
        if torch.is_autocast_enabled(CHECKED["device"]) or torch.get_default_dtype() != torch.float32:
            return False
        if any(each.device.type != CHECKED["device"] for each in [*tensors, *weights.values()]):
            return False
        if _layout(self, weights) != self._checked_layout:
            return False
        if not torch.is_grad_enabled():
            return True
        if not CHECKED["gradients"]:
            return not any(each.requires_grad for each in [*tensors, *weights.values()])
        chosen = self._checked_gradients
        return not any(
            each.requires_grad and self._checked_frozen[n] for n, each in enumerate(weights.values())
        ) and not any(each.requires_grad and len(chosen) > 0 and n not in chosen for n, each in enumerate(tensors))

    def _as_checked(self, inputs: list[Any], tensors: list[torch.Tensor]) -> list[Any] | None:
        """With as many defaults as the kernel was checked with. None if it was not checked on such inputs."""
        if any(
            type(each) not in (torch.Tensor, torch.nn.Parameter) or each.layout != torch.strided for each in tensors
        ):
            return None
        # Kernels may load whole vectors, and may launch on the default stream.
        if len(devices := {each.device for each in tensors}) != 1 or any(each.data_ptr() % 16 for each in tensors):
            return None
        if not _is_the_hardware(device := devices.pop()) or torch.jit.is_tracing():
            return None
        if device.type == "cuda" and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
            return None
        defaults = [default for _, default in _PARAMETERS[len(inputs) :]]
        forms = ([*inputs, *defaults[:count]] for count in range(len(defaults) + 1))
        return next((form for form in forms if signature(form) in self._checked_inputs), None)

    def _call_eagerly(self, inputs: list[Any], weights: list[torch.Tensor]) -> Any:
        tensors = [*_tensors(inputs), *weights]
        if (completed := self._as_checked(inputs, tensors)) is None:
            return super().forward(*inputs)
        device = tensors[0].device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            if self._kernel_in_use is None or not self._kernel_in_use.is_for(weights, self.training):
                self._kernel_in_use = _Kernel(self, weights, device)
            with torch.set_grad_enabled(CHECKED["gradients"] and torch.is_grad_enabled()):
                return self._kernel_in_use.model(*completed)

    def _call_as_operator(self, inputs: list[Any], weights: list[torch.Tensor]) -> Any:
        """As one operator. The original is traced for the form of its output, and the compiler then drops it."""
        output = super().forward(*inputs)
        leaves, structure = tree_flatten(output)
        tensors, results = _tensors(inputs), _tensors(leaves)
        outline = [part for each in tensors for part in (str(each.dtype), *each.shape)]
        is_plain = all(isinstance(each, (torch.Tensor, *_PLAIN)) for each in tree_leaves(inputs))
        if CHECKED["writes_inputs"] or not is_plain or not results:
            return output
        if not any(_are_equal(outline, each) for each in self._checked_outlines):
            return output
        form = repr(tree_map(_constant, inputs))
        shapes = repr([([guard_scalar(size) for size in each.shape], str(each.dtype)) for each in results])
        made = iter(_forward(self._operator_handle, form, [*tensors, *weights], shapes))
        return tree_unflatten([next(made) if isinstance(each, torch.Tensor) else each for each in leaves], structure)


class _Kernel:
    """The kernel's model, for one set of weights."""

    def __init__(self, original: ModelNew, weights: list[torch.Tensor], device: torch.device) -> None:
        args, kwargs = original._constructor_arguments
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
            construct = functools.partial(_kernel_class(), *args, **kwargs)
            self.model = placed(construct, device, CHECKED["dtype"], original.training)
            self.model.load_state_dict(original.state_dict(), strict=False)
            if CHECKED["reads_weights"]:
                tie(self.model, original.state_dict(keep_vars=True))
        self._weights, self._stamp = weights, _stamp(weights, original.training)  # held, so that their ids stay theirs
        # Writes through `.data` leave a tensor's version as it was.
        self._watched = [] if CHECKED["reads_weights"] else list(map(_sample, weights))
        self._seen = torch.cat(self._watched) if self._watched else None

    def is_for(self, weights: list[torch.Tensor], training: bool) -> bool:
        if self._stamp != _stamp(weights, training):
            return False
        return self._seen is None or torch.equal(self._seen, torch.cat(self._watched))


@functools.cache
def _kernel_class() -> Any:
    return _imported("kernel", KERNEL, vars(_problem)).ModelNew


def _stamp(weights: list[torch.Tensor], training: bool) -> list[object]:
    counts = not CHECKED["reads_weights"]
    return [training, *((id(w), w.data_ptr(), counts and not w.is_inference() and w._version) for w in weights)]


def _sample(weight: torch.Tensor) -> torch.Tensor:
    step = weight.numel() // _SAMPLES | 1
    spread = weight.detach().as_strided((-(-weight.numel() // step),), (step,))
    return spread.view(torch.uint8) if spread.itemsize == 1 else spread


def _weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _tensors(values: list[Any]) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _layout(module: torch.nn.Module, weights: dict[str, torch.Tensor], cast: bool = False) -> list[object]:
    """What a kernel may have assumed of the layers. With `cast`, as they were once the judge had cast them."""
    layout: list[object] = []
    for layer in list(module.modules())[1:]:
        hooked = len(layer._forward_hooks) + len(layer._forward_pre_hooks) > 0 and not cast
        layout.append((type(layer).__name__, cast or layer.training == module.training, hooked))
    for name, weight in weights.items():
        dtype = _DTYPE if cast and torch.float32 != _DTYPE and weight.is_floating_point() else weight.dtype
        lazy = cast and torch.nn.parameter.is_lazy(weight)
        layout.append(None if lazy else (name, dtype, tuple(weight.shape), weight.stride()))
    return layout


@functools.cache
def _is_the_hardware(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(CHECKED["capability"] == "{}.{}".format(*torch.cuda.get_device_capability(device)))
    return CHECKED["vectors"] in (None, torch.backends.cpu.get_cpu_capability())


@functools.cache
def _checked_signatures() -> dict[str, list[str]]:
    """By the constructor's arguments."""
    found: dict[str, list[str]] = {}
    with torch.random.fork_rng([]):
        for sizes, inputs in zip(workloads_of(vars(_problem)), CHECKED["signatures"], strict=True):
            found.setdefault(_constructed(*init_arguments(vars(_problem), sizes)), []).append(inputs)
    return found


def _constructed(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    bound = inspect.signature(Model.__init__).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return signature(tree_map(_without_address, dict(bound.arguments)))


def _without_address(value: Any) -> Any:
    return getattr(value, "__dict__", value) if type(value).__repr__ is object.__repr__ else value


@functools.cache
def _differentiated() -> list[int]:
    """The places of the inputs whose gradients were checked, if the problem chose some."""
    if not (CHECKED["gradients"] and "requires_grad" in PROBLEM):
        return []
    with torch.random.fork_rng([]):
        return [n for n, each in enumerate(_tensors(list(_problem.get_inputs()))) if each.requires_grad]


def _positional(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """Without the defaults at their end. None if some are missing, or can only be given by keyword."""
    rest = dict(kwargs)
    inputs = list(args) + [rest.pop(name, default) for name, default in _PARAMETERS[len(args) :]]
    while 0 < len(inputs) <= len(_PARAMETERS):
        default = _PARAMETERS[len(inputs) - 1][1]
        if not (isinstance(inputs[-1], _PLAIN) and type(inputs[-1]) is type(default) and inputs[-1] == default):
            break
        inputs.pop()
    return None if rest or any(each is inspect.Parameter.empty for each in inputs) else inputs


def _outline_in(checked: str) -> list[Any]:
    """The dtypes and sizes in a signature, which can be compared with symbolic sizes."""
    tensors = re.findall(r"(\w+)(\[[\d, ]*\])/", checked)
    return [part for dtype, shape in tensors for part in (f"torch.{dtype}", *ast.literal_eval(shape))]


def _are_equal(outline: list[Any], checked: list[Any]) -> bool:
    if len(outline) != len(checked):
        return False
    for n, part in enumerate(outline):
        if isinstance(part, str) != isinstance(checked[n], str) or part != checked[n]:
            return False
    return True


def _constant(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _TENSOR
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _call(
    handle: torch.Tensor, form: str, tensors: list[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The outputs, and the tensors that they were made from: the module's own weights stand in for their aliases."""
    module, given = _instances[int(handle)], iter(tensors)
    blanked = eval(form, {"inf": torch.inf, "nan": torch.nan})  # what `_call_as_operator` wrote
    inputs = tree_map(lambda each: next(given) if each == _TENSOR else each, blanked)
    own = _weights(module)
    weights = dict(zip(own, given, strict=True))
    if all(own[name].data_ptr() == weights[name].data_ptr() for name in own):
        weights, output = own, module._call_eagerly(inputs, list(own.values()))
    else:
        output = torch.func.functional_call(module, weights, tuple(inputs))
    return _tensors([output]), [*_tensors(inputs), *weights.values()]


def _fresh(results: Sequence[torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """An operator's results are contiguous, and share no memory with each other or with its arguments."""
    used, fresh = {each.untyped_storage().data_ptr() for each in tensors}, []
    for result in results:
        shared = result.untyped_storage().data_ptr() in used or result.storage_offset() or not result.is_contiguous()
        fresh.append(result.detach().clone(memory_format=torch.contiguous_format) if shared else result.detach())
        used.add(fresh[-1].untyped_storage().data_ptr())
    return fresh


@torch.library.custom_op(f"{_NAME}::forward", mutates_args=())
def _forward(handle: torch.Tensor, form: str, tensors: list[torch.Tensor], shapes: str) -> list[torch.Tensor]:
    with torch.no_grad():
        return _fresh(_call(handle, form, tensors)[0], tensors)


@_forward.register_fake
def _forward_shapes(handle: torch.Tensor, form: str, tensors: list[torch.Tensor], shapes: str) -> list[torch.Tensor]:
    outputs = ast.literal_eval(shapes)
    return [tensors[0].new_empty(shape, dtype=getattr(torch, dtype.partition(".")[2])) for shape, dtype in outputs]


@torch.library.custom_op(f"{_NAME}::backward", mutates_args=())
def _backward(
    handle: torch.Tensor, form: str, tensors: list[torch.Tensor], upstream: list[torch.Tensor], wanted: list[bool]
) -> list[torch.Tensor]:
    """A compiled graph cannot keep what the kernel saved for its backward pass, so the forward pass is run again."""
    keys = torch._C.DispatchKey  # an operator runs with these switched off
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaves = [each.detach().requires_grad_(needs) for each, needs in zip(tensors, wanted, strict=True)]
        outputs, used = _call(handle, form, leaves)
        pairs = [(each, given) for each, given in zip(outputs, upstream, strict=True) if each.requires_grad]
        differentiated, given = zip(*pairs, strict=True)
        sources = list(itertools.compress(used, wanted))
        gradients = torch.autograd.grad(differentiated, sources, given, materialize_grads=True)
    return _fresh(gradients, [*tensors, *upstream])


@_backward.register_fake
def _backward_shapes(
    handle: torch.Tensor, form: str, tensors: list[torch.Tensor], upstream: list[torch.Tensor], wanted: list[bool]
) -> list[torch.Tensor]:
    return [each.new_empty(each.shape) for each in itertools.compress(tensors, wanted)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    handle, ctx.form, tensors, _ = inputs
    ctx.save_for_backward(handle, *tensors)


def _differentiate(ctx: Any, upstream: list[torch.Tensor | None]) -> tuple[Any, ...]:
    handle, *tensors = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[2])
    given = [tensors[0].new_zeros(()) if each is None else each for each in upstream]
    gradients = iter(_backward(handle, ctx.form, tensors, given, wanted))
    return None, None, [next(gradients) if needs else None for needs in wanted], None


_forward.register_autograd(_differentiate, setup_context=_keep)
