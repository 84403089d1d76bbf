"""The text of an exported module."""

import hashlib
import pprint
import textwrap
import time

from kernelbench_env import __version__
from kernelbench_env.config import ScoringSettings
from kernelbench_env.runs.modules.checks import DTYPES, MODES, Usable
from kernelbench_env.runs.modules.embedding import embedded
from kernelbench_env.verdict import DeviceInfo, Verdict, shown

_SIGNATURES_SHOWN = 8


def module_text(kernel: Usable, compiled: Verdict, device: DeviceInfo, settings: ScoringSettings) -> str:
    problem = kernel.fit.problem
    checked = {
        "name": f"kernel_{hashlib.sha256((problem.source + kernel.code).encode()).hexdigest()[:12]}",
        "device": device.kind,
        "capability": device.capability,
        "vectors": device.vectors,
        "dtype": DTYPES[settings.precision],
        "signatures": kernel.fit.signatures,
        "training": kernel.training,
        "gradients": settings.gradients,
        "reads_weights": kernel.reads_weights,
        "writes_inputs": kernel.fit.writes_inputs,
    }
    given = {"PROBLEM": _literal(problem.source), "KERNEL": _literal(kernel.code)}
    given["CHECKED"] = pprint.pformat(checked, width=110, sort_dicts=False)
    return f"{_header(kernel, compiled, device, settings)}\n{embedded('runtime', given)}"


def speeds(kernel: Usable, compiled: Verdict) -> str:
    against = f"{compiled.speedup:.3g}x torch.compile" if compiled.speedup else "not measured against torch.compile"
    return f"{kernel.eager.speedup:.3g}x eager torch, {against}"


def _header(kernel: Usable, compiled: Verdict, device: DeviceInfo, settings: ScoringSettings) -> str:
    signatures, passes = kernel.fit.signatures, "forward and backward" if settings.gradients else "forward only"
    against = {shown(each.sizes): f", {each.speedup:.3g}x torch.compile" for each in compiled.workloads}
    lines = [
        f"A kernel that a language model wrote, exported by kernelbench-env {__version__}.",
        "It is not confined here, so read KERNEL below before you run it.",
        "",
        f"Problem: {kernel.fit.problem.id}",
        f"Checked on: {device.name}, on {time.strftime('%Y-%m-%d')}, at precision {settings.precision}",
        f"Checked in: {' and '.join(MODES[mode] for mode in kernel.training)} mode, {passes}",
        "Checked inputs, as dtype[shape]/[strides]:",
        *(f"  {each}" for each in signatures[:_SIGNATURES_SHOWN]),
        *["  and the others in CHECKED below"] * (len(signatures) > _SIGNATURES_SHOWN),
        f"Speed of the kernel alone: {speeds(kernel, compiled)}. {'' if compiled.speedup else compiled.feedback}",
        *(
            f"  {shown(each.sizes)}: {each.speedup:.3g}x eager torch{against.get(shown(each.sizes), '')}"
            for each in kernel.eager.workloads
        ),
        "",
        "`ModelNew` takes the original's constructor arguments and state_dict. Any call that was not checked runs the "
        "original, on the same parameters, and `uses_kernel(*inputs)` says which a call would run.",
    ]
    if not kernel.reads_weights:
        lines.append("The kernel keeps its own copy of the weights, and is set up again whenever they change.")
    return "".join(f"# {part}".rstrip() + "\n" for line in lines for part in _wrapped(line))


def _wrapped(line: str) -> list[str]:
    """Nothing in it can end the comment."""
    return textwrap.wrap("".join(each if each.isprintable() else " " for each in line), 118) or [""]


def _literal(source: str) -> str:
    escaped = source.replace("\\", "\\\\").replace("'''", r"\'\'\'").replace("\r", "\\r").rstrip("\n")
    return f"'''\\\n{escaped}\n'''"
