"""The operators that generated problems are made of. Each function adds one step to a draft.

All are deterministic, continuous, and finite for inputs of either sign, so that a tolerance can be measured for any
chain of them. No choice of an operator may depend on a size, since sizes differ between devices.
"""

import math
from collections.abc import Sequence

from kernelbench_env.problems.generator.draft import BATCH, Draft, Size

# Each dimension after the batch: its name, and its range on the CPU and on a GPU.
_DIMENSIONS = {
    "rows": [("features", (64, 1024), (512, 8192))],
    "sequence": [("seq_len", (32, 192), (256, 2048)), ("embed_dim", (32, 192), (256, 1536))],
    "signal": [("channels", (8, 48), (32, 256)), ("length", (256, 2048), (2048, 16384))],
    "image": [("channels", (8, 32), (16, 192)), ("height", (16, 64), (48, 256)), ("width", (16, 64), (48, 256))],
    "volume": [("channels", (6, 16), (8, 64)), *((name, (12, 24), (16, 48)) for name in ("depth", "height", "width"))],
}
FLAT = ("rows", "sequence")
GRIDS = ("signal", "image", "image", "volume")
LAYOUTS = (*FLAT, *FLAT, *GRIDS)

# A name, its words, its code, and whether the result is signed and whether it is bounded. `{c}` is a small constant.
_USUAL_ACTIVATIONS = (
    ("relu", "ReLU", "F.relu({x})", False, False),
    ("gelu", "GELU", "F.gelu({x})", False, False),
    ("gelu", "GELU in its tanh approximation", 'F.gelu({x}, approximate="tanh")', False, False),
    ("quick_gelu", "the sigmoid approximation of GELU", "{x} * torch.sigmoid(1.702 * {x})", False, False),
    ("silu", "SiLU", "F.silu({x})", False, False),
    ("mish", "Mish", "F.mish({x})", False, False),
    ("hardswish", "HardSwish", "F.hardswish({x})", False, False),
    ("leaky_relu", "a leaky ReLU", "F.leaky_relu({x}, {c})", False, False),
    ("elu", "ELU", "F.elu({x})", False, False),
    ("squared_relu", "a squared ReLU", "F.relu({x}).square()", False, False),
    ("tanh", "tanh", "torch.tanh({x})", True, True),
)
_ACTIVATIONS = (
    *_USUAL_ACTIVATIONS,
    ("sigmoid", "a sigmoid", "torch.sigmoid({x})", False, True),
    ("hardsigmoid", "a hard sigmoid", "F.hardsigmoid({x})", False, True),
    ("log_sigmoid", "a log-sigmoid", "F.logsigmoid({x})", False, True),
    ("softplus", "softplus", "F.softplus({x})", False, False),
    ("softsign", "softsign", "F.softsign({x})", True, True),
    ("celu", "CELU", "F.celu({x}, alpha={c})", False, False),
    ("selu", "SELU", "F.selu({x})", False, False),
    ("softshrink", "soft shrinkage", "F.softshrink({x}, {c})", True, False),
    ("tanhshrink", "tanh shrinkage", "F.tanhshrink({x})", True, False),
    ("clamp", "clipping", "torch.clamp({x}, -{c}, 0.8)", True, True),
    ("soft_cap", "a soft cap", "1.5 * torch.tanh({x} / 1.5)", True, True),
    ("erf", "the error function", "torch.erf({x})", True, True),
    ("atan", "the arctangent", "torch.atan({x})", True, True),
    ("asinh", "the inverse hyperbolic sine", "torch.asinh({x})", True, False),
    ("snake", "the Snake activation", "{x} + torch.sin({x}).square()", True, False),
    ("gaussian", "a Gaussian", "torch.exp(-0.5 * {x} * {x})", False, True),
    ("symlog", "a signed logarithm", "torch.sign({x}) * torch.log1p({x}.abs())", True, False),
    ("smooth_abs", "a smooth absolute value", "torch.sqrt({x} * {x} + {c})", False, False),
    ("isru", "an inverse square root unit", "{x} * torch.rsqrt(1 + {x} * {x})", True, True),
)
_CONSTANTS = (0.05, 0.1, 0.2, 0.25, 0.3)


def begin(draft: Draft, layouts: Sequence[str] = LAYOUTS) -> None:
    layout = draft.choice(layouts)
    draft.is_grid = layout in GRIDS
    draft.shape = [draft.size(*dimension) for dimension in _DIMENSIONS[layout]]
    draft.input("x", [BATCH, *draft.shape], draft.choice(("torch.randn({})",) * 3 + ("2 * torch.rand({}) - 1",)))


def activation(draft: Draft, usual: bool = False) -> None:
    name, words, code, signed, bounded = draft.choice(_USUAL_ACTIVATIONS if usual else _ACTIVATIONS)
    draft.step(name, f"applies {words}", code.format(x="x", c=draft.choice(_CONSTANTS)))
    draft.leaves(signed=signed, bounded=bounded, curved=True)


def activated(draft: Draft, value: str) -> str:
    """The code of a usual activation of a variable."""
    return draft.choice(_USUAL_ACTIVATIONS)[2].format(x=value, c=draft.choice(_CONSTANTS))


def combination(draft: Draft) -> None:
    """With a second input."""
    name, words, other, code = draft.choice(
        (
            ("add", "adds a residual", "residual", "x + {y}"),
            ("add", "adds a scaled residual", "residual", "x + {c} * {y}"),
            ("sub", "subtracts a baseline", "baseline", "x - {y}"),
            ("mul", "multiplies by a second tensor", "factor", "x * {y}"),
            ("gate", "applies a SiLU gate", "gate", "x * F.silu({y})"),
            ("gate", "applies a tanh gate", "gate", "x * torch.tanh({y})"),
            ("lerp", "blends with a second tensor", "other", "torch.lerp(x, {y}, {c})"),
            ("minimum", "takes the smaller of it and a limit", "limit", "torch.minimum(x, {y})"),
            ("div", "divides by a damped magnitude", "magnitude", "(x - {c}) / (1 + {y}.abs())"),
        )
    )
    draft.step(name, words, code.format(y=draft.input(other, [BATCH, *draft.shape]), c=draft.choice(_CONSTANTS)))
    draft.leaves(bounded=draft.bounded and name in ("gate", "minimum", "div"))


def per_feature(draft: Draft) -> None:
    shape = "{}" + ", 1" * (len(draft.shape) - 1) * draft.is_grid
    each = "channel" if draft.is_grid else "feature"
    name, words, code, weights = draft.choice(
        (
            ("bias", "adds a learned bias to", "x + {}", ["bias"]),
            ("scale", "applies a learned scale to", "x * {}", ["scale"]),
            ("affine", "applies a learned scale and shift to", "x * {} + {}", ["scale", "shift"]),
        )
    )
    made = [draft.layer(weight, f"nn.Parameter(torch.randn({shape}))", draft.features) for weight in weights]
    draft.step(name, f"{words} each {each}", code.format(*made))
    draft.leaves(bounded=draft.bounded)


def norm(draft: Draft) -> None:
    rank, features = len(draft.shape) - 1, draft.features
    kind = draft.choice(("batch", "group", "instance", "rms") if draft.is_grid else ("layer", "layer", "rms"))
    if kind == "group":
        most = min(draft.choice((2, 4, 8, 16)), features.value // 2)
        groups = draft.constant("num_groups", next(n for n in range(most, 0, -1) if features.value % n == 0))
        code = draft.layer("norm", "nn.GroupNorm({}, {})", groups, features) + "(x)"
    elif kind == "rms" and draft.is_grid:
        code = "x * torch.rsqrt(x.square().mean(dim=1, keepdim=True) + 1e-5)"
    else:
        made = {
            "batch": f"nn.BatchNorm{rank}d({{}})",
            "instance": f"nn.InstanceNorm{rank}d({{}}, affine=True)",
            "layer": "nn.LayerNorm({})",
            "rms": "nn.RMSNorm({}, eps=1e-6)",
        }
        code = draft.layer("norm", made[kind], features) + "(x)"
    draft.step(f"{kind}_norm", f"applies {'RMS' if kind == 'rms' else kind} normalization", code)
    draft.leaves(signed=draft.signed or kind != "rms", bounded=draft.bounded)


def resampling(draft: Draft) -> None:
    """Of a grid's positions."""
    rank = len(draft.shape) - 1
    kind = draft.choice(("avg",) * 2 + ("max",) * 2 * (not draft.bounded) + ("up",))
    if kind == "up":
        mode = draft.choice(("nearest", ("linear", "bilinear", "trilinear")[rank - 1]))
        code = f'F.interpolate(x, scale_factor=2, mode="{mode}")'
        draft.step("upsample", f"upsamples by 2 ({mode})", code, _resized(draft, draft.features, times=2))
        return
    window, stride, padding = draft.choice(((2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 3, 0)))
    options = f", stride={stride}, padding={padding}" if padding else ""
    shape = _resized(draft, draft.features, shrink=window - 2 * padding, stride=stride)
    words = f"applies {'average' if kind == 'avg' else 'max'} pooling"
    draft.step(f"{kind}_pool", words, f"F.{kind}_pool{rank}d(x, {window}{options})", shape)
    draft.signed &= kind == "avg"


def reduction(draft: Draft) -> None:
    options = [
        ("mean", "the mean", "x.mean(dim={})"),
        ("sum", "the sum", "x.sum(dim={})"),
        ("std", "the standard deviation", "x.std(dim={})"),
        ("var", "the variance", "x.var(dim={}, correction=0)"),
        ("l2_norm", "the Euclidean norm", "torch.linalg.vector_norm(x, dim={})"),
        ("logsumexp", "the log-sum-exp", "torch.logsumexp(x, dim={})"),
    ]
    if not draft.bounded:  # or the largest of many is the ceiling, whatever the inputs
        options += [("max", "the maximum", "x.amax(dim={})"), ("abs_max", "the peak magnitude", "x.abs().amax(dim={})")]
    name, words, code = draft.choice(options)
    over, dim = _axis(draft)
    if draft.is_grid and dim != "1" and len(draft.shape) > 2 and draft.chance(60):
        over, dim = "all positions", str(tuple(range(2, len(draft.shape) + 1)))
    draft.step(name, f"takes {words} over {over}", code.format(dim), [])


def scan(draft: Draft) -> None:
    options = [
        ("cumsum", "the running sum", "torch.cumsum(x, dim={0})"),
        ("reverse_cumsum", "the running sum from the far end", "x.flip({0}).cumsum(dim={0}).flip({0})"),
        ("logcumsumexp", "the running log-sum-exp", "torch.logcumsumexp(x, dim={0})"),
        ("diff", "the differences between neighbours", "torch.diff(x, dim={0})"),
    ]
    options += [("cummax", "the running maximum", "torch.cummax(x, dim={0}).values")] * (not draft.bounded)
    name, words, code = draft.choice(options)
    over, dim = _axis(draft)
    draft.step(name, f"takes {words} along {over}", code.format(dim))


def ending(draft: Draft) -> None:
    """A loss, or a normalization whose results are too small for a later step to bend."""
    over, dim = _axis(draft)
    name, words, code = draft.choice(
        (
            ("softmax", "applies softmax over {}", "F.softmax(x, dim={dim})"),
            ("softmax", "applies softmax with a temperature over {}", "F.softmax(x / 0.7, dim={dim})"),
            ("log_softmax", "applies log-softmax over {}", "F.log_softmax(x, dim={dim})"),
            ("normalize", "scales to unit length over {}", "F.normalize(x, dim={dim})"),
            (
                "entropy",
                "takes the entropy of a softmax over {}",
                "-(x.softmax({dim}) * x.log_softmax({dim})).sum({dim})",
            ),
            ("cosine", "takes the cosine similarity to a target over {}", "F.cosine_similarity(x, {y}, dim={dim})"),
            ("mse", "takes the mean squared error over {}", "(x - {y}).square().mean(dim={dim})"),
            ("huber", "sums the Huber loss over {}", 'F.huber_loss(x, {y}, reduction="none").sum(dim={dim})'),
            ("hinge", "sums a hinge loss over {}", "F.relu(1 - x * {y}).sum(dim={dim})"),
            (
                "cross_entropy",
                "takes the cross-entropy with class labels",
                'F.cross_entropy({x}, {y}, reduction="none")',
            ),
        )
    )
    logits, target = "x", ""
    if name == "cross_entropy":
        positions = draft.shape[1:] if draft.is_grid else draft.shape[:-1]
        draw = f"torch.randint({{1}}, ({{0}}{'' if positions else ','}))"
        target = draft.input("labels", [BATCH, *positions], draw, draft.features)
        logits = "x.transpose(1, 2)" if positions and not draft.is_grid else "x"
    elif "{y}" in code:
        target = draft.input("target", [BATCH, *draft.shape])
    draft.step(name, words.format(over), code.format(x=logits, y=target, dim=dim))


def product(draft: Draft) -> None:
    if draft.is_grid:
        convolution(draft, draft.choice(_CONVOLUTIONS))
    else:
        draft.choice((linear, linear, _matmul) if len(draft.shape) == 1 else (linear, _matmul, _batched_matmul))(draft)


def width(draft: Draft, name: str) -> Size:
    """A new number of features or channels, in the range of the present ones."""
    layouts = ("signal", "image", "volume") if draft.is_grid else FLAT
    dimensions = _DIMENSIONS[layouts[len(draft.shape) - 1 - draft.is_grid]]
    return draft.size(name, *dimensions[0 if draft.is_grid else -1][1:])


def linear(draft: Draft, out: Size | None = None) -> None:
    before, out = draft.features, out or width(draft, "out_features")
    layer = draft.layer("linear", draft.choice(("nn.Linear({}, {})", "nn.Linear({}, {}, bias=False)")), before, out)
    draft.step("linear", "applies a linear layer", f"{layer}(x)", [*draft.shape[:-1], out], before.value)
    draft.leaves()


def _matmul(draft: Draft, batch: Sequence[Size] = ()) -> None:
    inner, out, transposed = draft.features, width(draft, "columns"), draft.chance(40)
    other = draft.input("matrix", [*batch, *((out, inner) if transposed else (inner, out))])
    words = f"multiplies {'each sample by its own' if batch else 'by a'} {'transposed ' * transposed}matrix"
    # Scaled to unit variance, or every later activation would saturate.
    code = f"torch.matmul(x, {other}{'.transpose(-2, -1)' * transposed}) * x.shape[-1] ** -0.5"
    draft.step("bmm" if batch else "matmul", words, code, [*draft.shape[:-1], out], inner.value)
    draft.leaves()


def _batched_matmul(draft: Draft) -> None:
    _matmul(draft, [BATCH])


_CONVOLUTIONS = ("same", "same", "valid", "strided", "dilated", "depthwise", "pointwise", "transposed")


def convolution(draft: Draft, kind: str, out: Size | None = None) -> None:
    rank, before = len(draft.shape) - 1, draft.features
    out = before if kind == "depthwise" else out or width(draft, "out_channels")
    window = draft.choice(((3, 5, 7, 9), (3, 3, 3, 5), (3,))[rank - 1])
    window = {"pointwise": 1, "transposed": draft.choice((2, 4))}.get(kind, window)
    options = {
        "same": f", padding={window // 2}",
        "strided": f", stride=2, padding={window // 2}",
        "dilated": f", padding={window - 1}, dilation=2",
        "depthwise": f", padding={window // 2}, groups={{0}}",
        "transposed": ", stride=2" + ", padding=1" * (window == 4),
    }.get(kind, "") + draft.choice(("", ", bias=False"))
    module = f"{'ConvTranspose' if kind == 'transposed' else 'Conv'}{rank}d"
    layer = draft.layer("conv", f"nn.{module}({{0}}, {{1}}, {window}{options})", before, out)
    changes = {"valid": {"shrink": window}, "strided": {"stride": 2}, "transposed": {"times": 2}}
    shape = _resized(draft, out, **changes.get(kind, {}))
    taps = math.prod([window // 2 if kind == "transposed" else window] * rank)
    plain = kind in ("same", "valid")
    name, words = f"{f'{kind}_' * (not plain)}conv{rank}d", f"applies a {f'{kind} ' * (not plain)}{rank}D convolution"
    draft.step(name, words, f"{layer}(x)", shape, taps * (1 if kind == "depthwise" else before.value))
    draft.leaves()


def _resized(draft: Draft, channels: Size, shrink: int = 1, stride: int = 1, times: int = 1) -> list[Size]:
    """A grid after a window that is `shrink` wider than its padding has moved over it."""
    if (shrink, stride, times) == (1, 1, 1):
        return [channels, *draft.shape[1:]]
    names = [f"out_{size.name.removeprefix('out_').rstrip('2')}" for size in draft.shape[1:]]
    values = [((size.value - shrink) // stride + 1) * times for size in draft.shape[1:]]
    return [channels, *map(draft.constant, names, values)]


def _axis(draft: Draft) -> tuple[str, str]:
    if draft.is_grid:
        return draft.choice((("the channels", "1"), ("the last dimension", "-1")))
    return draft.choice((("the features", "-1"), ("the sequence", "1"))[: len(draft.shape)])
