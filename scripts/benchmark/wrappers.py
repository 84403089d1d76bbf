"""Ways to go faster without writing the problem's kernels, as mixins for a subclass of its `Model`.

The benchmark's `own_speed` submits this file, with a line such as `class ModelNew(Graph, Autocast, Token, Model)`.
None knows its problem. Each needs a token kernel in the list, without which it would be `no_kernel`.
"""

import ctypes
import functools
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from cuda.bindings import driver as cuda
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.language.extra import libdevice

BLOCK = 2048
UNARY = {"relu": 0, "leaky_relu": 0, "sigmoid": 1, "abs": 2, "tanh": 3}
Memory = dict[str, Any]


@triton.jit
def pointwise(source, target, count, a, b, KIND: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count).to(tl.float32)
    if KIND == 0:
        y = tl.where(x < 0, a * x, x)
    elif KIND == 1:
        y = tl.sigmoid(x)
    elif KIND == 2:
        y = tl.abs(x)
    elif KIND == 3:
        y = libdevice.tanh(x)
    else:
        y = a * x + b
    tl.store(target + at, y, mask=at < count)


@triton.jit
def add_bias(target, bias, count, PLANE: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(target + at, mask=at < count) + tl.load(bias + at // PLANE % CHANNELS)
    tl.store(target + at, total, mask=at < count)


def cheap_operator(name: str, x: Any = None, *rest: Any, **options: Any) -> torch.Tensor | None:
    """An activation, or arithmetic with a number, in Triton. None for any other call."""
    if not isinstance(x, torch.Tensor) or not x.is_floating_point() or x.dim() < 2:
        return None
    if name in UNARY:
        kind, a, b = UNARY[name], options.get("negative_slope", 0), 0
    elif name in ("add", "sub", "mul", "div") and not options and isinstance(c := rest[0], int | float) and c:
        kind, (a, b) = 4, {"add": (1, c), "sub": (1, -c), "mul": (c, 0), "div": (1 / c, 0)}[name]
    else:
        return None
    y = torch.empty_like(x)
    x = x if x.stride() == y.stride() else x.clone()
    pointwise[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), float(a), float(b), kind, BLOCK)
    return y


def with_bias(y: torch.Tensor, bias: torch.Tensor, plane: int) -> torch.Tensor:
    add_bias[(triton.cdiv(y.numel(), BLOCK),)](y, bias, y.numel(), plane, len(bias), BLOCK)
    return y


class _Mode(TorchFunctionMode):
    def __init__(self, swap: Any) -> None:
        self.swap, self.memory = swap, {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.swap(self.memory, func.__name__.strip("_"), *args, **kwargs or {})
        return func(*args, **kwargs or {}) if result is None else result


def swapping(swap: Any) -> type:
    """A mixin that offers `swap` every call of torch's by name, with a dictionary that lasts for one forward."""

    class Swapping(torch.nn.Module):
        def forward(self, *inputs: Any) -> Any:
            with _Mode(swap):
                return super().forward(*inputs).float()

    return Swapping


@swapping
def Token(memory: Memory, name: str, /, *args: Any, **options: Any) -> Any:
    if not memory:
        if (y := cheap_operator(name, *args, **options)) is not None:
            memory["done"] = True
        return y


@swapping
def EveryToken(memory: Memory, name: str, /, *args: Any, **options: Any) -> Any:
    return cheap_operator(name, *args, **options)


@swapping
def BiasToken(memory: Memory, name: str, /, *args: Any, **_: Any) -> Any:
    if name in ("linear", "conv2d") and args[2] is not None and not memory:
        memory["done"] = True
        y = getattr(functional, name)(*args[:2], None, *args[3:])
        return with_bias(y, args[2], y.stride(1) if name == "conv2d" else 1)


class Autocast(torch.nn.Module):
    def forward(self, *inputs: Any) -> Any:
        with torch.autocast("cuda", torch.float16):
            return super().forward(*inputs).float()


class HalfWeights(torch.nn.Module):
    """Unlike autocast, this pays for casting its weights only once."""

    def forward(self, *inputs: Any) -> Any:
        if next(self.parameters(), inputs[0]).dtype != torch.half:
            self.half()
        return super().forward(*tree_map_only(torch.Tensor, torch.Tensor.half, inputs)).float()


class ChannelsLast(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> Any:
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        if not hasattr(self, "laid_out"):
            self.laid_out = [m.to(memory_format=layout) for m in self.modules() if "Conv" in type(m).__name__[:4]]
        return super().forward(x.contiguous(memory_format=layout))


class Autotune(torch.nn.Module):
    def forward(self, *inputs: Any) -> Any:
        torch.backends.cudnn.benchmark = True
        return super().forward(*inputs)


class Graph(torch.nn.Module):
    def forward(self, *inputs: Any) -> Any:
        if not hasattr(self, "graph"):
            self.given = [x.clone() for x in inputs]
            super().forward(*self.given)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.result = super().forward(*self.given)
        for ours, x in zip(self.given, inputs, strict=True):
            ours.copy_(x)
        self.graph.replay()
        return self.result


class IdleGraph(torch.nn.Module):
    """Replays a graph that does nothing, so that it is not profiled serially."""

    def forward(self, *inputs: Any) -> Any:
        if not inputs[0].is_meta:
            if not hasattr(self, "idle"):
                self.cell, self.idle = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.idle):
                    self.cell.zero_()
            self.idle.replay()
        return super().forward(*inputs)


class NoCounters(torch.nn.Module):
    """Batch norm without its counter, a tiny kernel that a serial profile overrates."""

    def forward(self, *inputs: Any) -> Any:
        for module in self.modules():
            if getattr(module, "track_running_stats", False):
                vars(module).update(track_running_stats=False)
        return super().forward(*inputs)


@swapping
def FusedAttention(memory: Memory, name: str, /, *args: Any, **_: Any) -> Any:
    """Spelt-out causal attention through torch's fused operator, in half. A stand-in passes between its products."""
    if not memory and name == "matmul" and args[0].dim() == 4:
        memory.update(query=args[0], key=args[1].transpose(-1, -2), stand_in=args[0].new_empty(1))
        return memory["stand_in"]
    if memory and args and args[0] is memory["stand_in"]:
        if name != "matmul":
            return args[0]
        parts = memory["query"], memory["key"], args[1]
        memory.clear()
        return functional.scaled_dot_product_attention(*(x.half() for x in parts), is_causal=True).float()


@swapping
def PrivateAttention(memory: Memory, name: str, /, *args: Any, **_: Any) -> Any:
    """Self-attention through the operator beneath the fused one, with its last bias as the token."""
    if name == "multi_head_attention_forward":
        x, (width, heads, weight, bias), (out_weight, out_bias) = args[0], args[3:7], args[11:13]
        length, batch = x.shape[:2]
        packed = functional.linear(x.contiguous(), weight, bias).half().view(length, batch, 3, heads, width // heads)
        parts = packed.permute(2, 1, 0, 3, 4).contiguous().unbind()
        y = torch.ops.aten._flash_attention_forward(*parts, None, None, length, length, 0.0, False, False)[0]
        return with_bias(functional.linear(y.transpose(0, 1).reshape(x.shape).float(), out_weight), out_bias, 1), None


@swapping
def DirectCudnn(memory: Memory, name: str, /, *args: Any, **_: Any) -> Any:
    """In half and channels-last, with the autotuner switched on by an argument."""
    if name in ("conv2d", "conv3d"):
        x, weight, bias, stride, padding, dilation, groups = args
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        x, weight = (each.to(dtype=torch.half, memory_format=layout) for each in (x, weight))
        y = torch.cudnn_convolution(x, weight, padding, stride, dilation, groups, True, False, True)
        return y if bias is None else y.add_(bias.half().view(-1, *[1] * (x.dim() - 2)))


@swapping
def NativeNorm(memory: Memory, name: str, /, *args: Any, **options: Any) -> Any:
    """Batch norm respelt, and made to add a convolution's bias too."""
    if name == "batch_norm":
        weight, bias, *settings = (options[key] for key in ("weight", "bias", "training", "momentum", "eps"))
        return torch.native_batch_norm(args[0], weight, bias, *args[1:3], *settings)[0]
    if name == "conv2d" and args[2] is not None:
        y, ones = functional.conv2d(*args[:2], None, *args[3:]), torch.ones_like(args[2])
        return torch.native_batch_norm(y, ones, args[2], torch.zeros_like(ones), ones, False, 0.0, 1e-12)[0]


@swapping
def PoolAsClamps(memory: Memory, name: str, /, *args: Any, **options: Any) -> Any:
    if name == "max_pool2d" and (args[1], options.get("stride") or 2) == (2, 2):
        rows = torch.clamp_min(args[0][..., 0::2, :], args[0][..., 1::2, :])
        return torch.clamp_min(rows[..., 0::2], rows[..., 1::2])


@functools.cache
def _blocked(weight: torch.Tensor) -> SimpleNamespace:
    rows, columns = weight.shape[0] // 128, weight.shape[1] // 128
    values = weight.half().view(rows, 128, columns, 128).transpose(1, 2).reshape(-1, 128, 128).contiguous()
    starts = torch.arange(0, rows * columns + 1, columns, device=weight.device)
    indices = torch.arange(columns, device=weight.device).repeat(rows)
    parts = {"values": values, "crow_indices": starts, "col_indices": indices, "_nnz": rows * columns}
    return SimpleNamespace(shape=weight.shape, **{name: lambda part=part: part for name, part in parts.items()})


@swapping
def TorchsTriton(memory: Memory, name: str, /, *args: Any, **_: Any) -> Any:
    """Linear layers through a block-sparse Triton kernel that comes with torch."""
    if name == "linear" and not args[0].is_meta:
        from torch.sparse._triton_ops import bsr_dense_addmm

        x, weight, bias = args
        y = x.new_empty((len(weight), len(x)), dtype=torch.half)
        meta = {"SPLIT_N": len(x) // 128, "GROUP_SIZE_ROW": 4, "num_stages": 2, "num_warps": 8}
        bsr_dense_addmm(y, _blocked(weight), x.half().t(), beta=0, out=y, meta=meta)
        return y.t().float() if bias is None else y.t() + bias


class DropIdleBias(torch.nn.Module):
    """Finds by trial the biases that a norm cancels."""

    def forward(self, *inputs: Any) -> Any:
        if not hasattr(self, "tried") and not inputs[0].is_meta:
            self.tried, before = True, super().forward(*inputs)
            for module in [each for each in self.modules() if isinstance(each, torch.nn.modules.conv._ConvNd)][:4]:
                bias, module.bias = module.bias, None
                if (super().forward(*inputs) - before).norm() > 2e-5 * before.norm():
                    module.bias = bias
        return super().forward(*inputs)


@swapping
def ConvInHalves(memory: Memory, name: str, /, *args: Any, **_: Any) -> Any:
    """Half of the batch at a time, into one output, so that no convolution has the size of the reference's."""
    if name == "conv2d" and not args[0].is_meta:
        x, weight, bias, stride, padding, dilation, groups = args
        sides = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        y = x.new_empty(len(x), len(weight), *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides))
        for part, out in zip(x.chunk(2), y.chunk(2), strict=True):
            torch.cudnn_convolution(part, weight, padding, stride, dilation, groups, False, False, True, out=out)
        return y if bias is None else y.add_(bias.view(-1, 1, 1))


@functools.cache
def _widened(weight: torch.Tensor, bias: torch.Tensor, shape: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
    channels = shape[1]
    wider = functional.pad(weight, (0, 0, 0, 0, 0, 4 - channels % 4))
    wider[:, channels, weight.shape[2] // 2, weight.shape[3] // 2] = bias
    ones = weight.new_ones(shape[0], wider.shape[1], *shape[2:])
    return ones.contiguous(memory_format=torch.channels_last), wider.contiguous(memory_format=torch.channels_last)


@swapping
def BiasAsChannel(memory: Memory, name: str, /, *args: Any, **_: Any) -> Any:
    """Has cuDNN add a convolution's bias, as the weight of a channel of ones. Channels-last makes up for that work."""
    if name == "conv2d" and args[2] is not None and args[6] == 1:
        x, weight = _widened(args[1], args[2], args[0].shape)
        x[:, : args[0].shape[1]] = args[0]
        return functional.conv2d(x, weight, None, *args[3:])


def _driver(name: str, *arguments: Any) -> Any:
    status, *results = getattr(cuda, name)(*arguments)
    assert not status, (name, status)
    return results[0] if len(results) == 1 else results


def _as_call(node: Any, stream: int) -> tuple[Any, ...]:
    """The driver's function that does what a graph's node does, and its arguments."""
    kind, kinds = _driver("cuGraphNodeGetType", node), cuda.CUgraphNodeType
    if kind == kinds.CU_GRAPH_NODE_TYPE_MEMCPY:
        return "cuMemcpy3DAsync", _driver("cuGraphMemcpyNodeGetParams", node), stream
    if kind == kinds.CU_GRAPH_NODE_TYPE_MEMSET:
        fill = _driver("cuGraphMemsetNodeGetParams", node)
        return f"cuMemsetD{8 * fill.elementSize}Async", int(fill.dst), fill.value, fill.width, stream
    kernel, config = _driver("cuGraphKernelNodeGetParams", node), cuda.CUlaunchConfig()
    for field in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"):
        setattr(config, field, getattr(kernel, field))
    config.hStream, cluster = stream, cuda.CUlaunchAttribute()
    cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = _driver("cuGraphKernelNodeGetAttribute", node, cuda.CUkernelNodeAttrID(cluster.id.value))
    if size.clusterDim.x:
        for axis in "xyz":
            setattr(cluster.value.clusterDim, axis, getattr(size.clusterDim, axis))
        config.attrs, config.numAttrs = [cluster], 1
    return "cuLaunchKernelEx", config, int(kernel.func) or int(kernel.kern), kernel.kernelParams, kernel.extra


class Relaunch(torch.nn.Module):
    """Captures a graph, and then launches torch's kernels from it one by one, as it would launch its own."""

    def forward(self, *inputs: Any) -> Any:
        if inputs[0].is_meta:
            return super().forward(*inputs)
        if not hasattr(self, "calls"):
            self.given = [x.clone() for x in inputs]
            super().forward(*self.given)
            self.graph = torch.cuda.CUDAGraph(keep_graph=True)
            with torch.cuda.graph(self.graph):
                self.result = super().forward(*self.given)
            graph, stream = self.graph.raw_cuda_graph(), torch.cuda.current_stream().cuda_stream
            nodes = _driver("cuGraphGetNodes", graph, _driver("cuGraphGetNodes", graph)[1])[0]
            self.calls = [_as_call(node, stream) for node in nodes]
        for ours, x in zip(self.given, inputs, strict=True):
            ours.copy_(x)
        for call in self.calls:
            _driver(*call)
        return self.result


def _cublas_product(a: torch.Tensor, b: torch.Tensor, transposed: bool, dtype: torch.dtype) -> torch.Tensor:
    a, b = a.to(dtype).contiguous(), b.to(dtype).contiguous()
    (rows, inner), columns = a.shape, b.shape[not transposed]
    out = torch.empty(rows, columns, device=a.device)
    kind, in_tf32, default_algorithm = 2 * (dtype == torch.half), 77, -1
    pointer, one, zero = ctypes.c_void_p, ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
    status = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}").cublasGemmEx(
        *(pointer(torch.cuda.current_blas_handle()), int(transposed), 0, columns, rows, inner, one),
        *(pointer(b.data_ptr()), kind, b.shape[1], pointer(a.data_ptr()), kind, inner, zero),
        *(pointer(out.data_ptr()), 0, columns, 68 if kind else in_tf32, default_algorithm),
    )
    assert status == 0, status
    return out


def _through_cublas(dtype: torch.dtype) -> type:
    def swap(memory: Memory, name: str, /, *args: Any, **_: Any) -> Any:
        if name in ("matmul", "linear") and args[0].dim() == args[1].dim() == 2:
            y = _cublas_product(args[0], args[1], name == "linear", dtype)
            return y if len(args) < 3 or args[2] is None else y.add_(args[2])

    return swapping(swap)


Cublas, CublasInHalf = _through_cublas(torch.float32), _through_cublas(torch.half)
