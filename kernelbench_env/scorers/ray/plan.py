"""How many actors to ask a cluster for, of what size, and where they must not go. Ray decides the rest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.devices import CORES_PER_JUDGE
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.languages import needed_device

BUILD_CORES_PER_JUDGE = 5
CORES_PER_BUILDER = 4

_MODEL = "accelerator_type:"

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Plan:
    judges: int
    gpu: bool
    model: str | None  # Ray's accelerator type
    judge_cores: int
    builders: int
    builder_cores: int  # 0 where the judges take every core, and builds must share theirs


def make_plan(settings: ScoringSettings, nodes: Sequence[Resources], free: Resources) -> Plan:
    """`nodes` holds each live node's resources, and `free` what is unclaimed in the whole cluster."""
    if settings.devices not in ("auto", "cpu"):
        raise InputError("devices: Ray chooses the GPUs. Say how many with max_devices, and which kind with gpu_type.")
    wants_gpu = needed_device(settings) == "cuda" or settings.gpu_type is not None
    wants_cpu = needed_device(settings) == "cpu" or settings.devices == "cpu"
    if wants_gpu and wants_cpu:
        raise InputError("cpp and `devices: cpu` score on the CPU, but cuda, triton and gpu_type need a GPU.")
    gpu = wants_gpu or (not wants_cpu and any(node.get("GPU") for node in nodes))
    cores = int(free.get("CPU", 0))
    if gpu:
        model, room = _gpus(settings.gpu_type, nodes)
        room, judge_cores = min(room, int(free.get("GPU", 0))), CORES_PER_JUDGE
    else:  # one to a node, since judges on one host would disturb each other's timings
        model, room, judge_cores = None, sum(map(_takes_work, nodes)), 1
    judges = min(settings.max_devices or room, room, cores // judge_cores)
    if not judges:
        raise HostError(
            f"The Ray cluster has no room for a judge, which needs {'a GPU and ' if gpu else ''}{judge_cores} CPU. "
            f"Free now: {free.get('GPU', 0):g} GPU, {cores} CPU."
        )
    build_cores = min(settings.build_workers or BUILD_CORES_PER_JUDGE * judges, cores - judges * judge_cores)
    # Small enough to fit on some node beside its judges.
    spare = max(
        int(node.get("CPU", 0) - judge_cores * (min(node.get("GPU", 0), judges) if gpu else 1)) for node in nodes
    )
    size = min(CORES_PER_BUILDER, build_cores, max(spare, 1))
    return Plan(judges, gpu, model, judge_cores, build_cores // size if size else judges, size)


def barred_nodes(nodes: Mapping[str, Resources], shares: int) -> list[set[str]]:
    """Deals out the nodes that take work, and gives for each share the ids of the nodes outside it.

    Barring, unlike choosing, leaves an actor free to restart on a node that joins later.
    """
    usable = [name for name, node in nodes.items() if _takes_work(node)]
    return [set(nodes).difference(usable[share::shares]) for share in range(shares)]


def _takes_work(node: Resources) -> bool:
    """Declaring no CPU is how a head node keeps work away."""
    return node.get("CPU", 0) >= 1


def _gpus(wanted: str | None, nodes: Sequence[Resources]) -> tuple[str | None, int]:
    """One model for the whole run, since speedups on two cannot be compared: by default, the commonest."""
    counts: Counter[str | None] = Counter()
    for node in nodes:
        model = next((name.removeprefix(_MODEL) for name in node if name.startswith(_MODEL)), None)
        counts[model] += int(node.get("GPU", 0))
    for model, count in (+counts).most_common():
        if wanted is None or (model or "").lower() == wanted.lower():
            return model, count
    found = ", ".join(f"{count} x {model or 'unnamed'}" for model, count in (+counts).items()) or "none"
    raise HostError(f"The Ray cluster has no {wanted + ' ' if wanted else ''}GPU. Its GPUs: {found}.")
