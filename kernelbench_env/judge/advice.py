"""What limits a correct kernel, in a sentence or two, from records that grading has made anyway. Imports no torch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelbench_env.harness.messages import Extension, OwnKernel, Profile

MOST_SENTENCES = 2
NEAR_LIMIT = 0.7  # of the device's bandwidth or arithmetic rate
LAUNCH_BOUND, LOW_OCCUPANCY = 0.5, 0.25
SHORTEST_MS = 0.02  # of a kernel whose shape matters beside its launch
LEAST_SHARE = 0.25  # of the call's time, for its costliest kernel to be worth a word
WARP = 32
STACK_BYTES = 48  # of local memory, which a sine or a cosine needs on its rare slow path


class Chip(NamedTuple):
    """A GPU's multiprocessors, and what each holds."""

    multiprocessors: int
    threads: int
    shared_bytes: int
    registers: int = 1 << 16  # on every GPU that torch supports


class Limits(NamedTuple):
    """The least time for the problem, on this device."""

    moving_ms: float  # for its inputs, weights and outputs to cross memory once
    whole_ms: float  # with its products too
    reference_ms: float  # if that is less, the problem does not read all that it is given, and they say nothing


def advice(
    kernel_ms: float, profile: Profile | None, limits: Limits, chip: Chip | None, extensions: Sequence[Extension]
) -> str:
    bound = "memory bandwidth" if limits.moving_ms >= limits.whole_ms else "arithmetic rate"
    reached = limits.whole_ms / kernel_ms if limits.whole_ms * NEAR_LIMIT <= limits.reference_ms else 0.0
    if reached >= NEAR_LIMIT:
        return f" It is limited by the device's {bound}, so little is left to gain."
    causes = [each.handicap for each in extensions if each.handicap][:1]
    if chip and profile:
        causes += _on_a_gpu(kernel_ms, profile, chip)
    if not causes and reached and bound == "memory bandwidth":
        causes = [f"It reaches {reached:.0%} of the {bound}, so arithmetic, strided accesses or extra passes limit it."]
    return "".join(f" {cause}" for cause in causes[:MOST_SENTENCES])


def _on_a_gpu(kernel_ms: float, profile: Profile, chip: Chip) -> Iterator[str]:
    if profile.kernels > 2 and profile.total_ms < LAUNCH_BOUND * kernel_ms:
        busy = profile.total_ms / kernel_ms
        yield f"The GPU is busy for only {busy:.0%} of the call: it waits for the host's {profile.kernels} launches."
    if (kernel := profile.costliest) is None or kernel.ms < max(SHORTEST_MS, LEAST_SHARE * profile.total_ms):
        return
    if kernel.local_bytes > STACK_BYTES:
        yield (
            f"`{kernel.name}` spills: each thread keeps {kernel.local_bytes} bytes in local memory, "
            f"beside its {kernel.registers} registers."
        )
    if kernel.blocks < chip.multiprocessors * 3 / 4:
        yield f"`{kernel.name}` has too few blocks: {kernel.blocks}, for {chip.multiprocessors} multiprocessors."
    elif (held := _occupancy(kernel, chip))[0] <= LOW_OCCUPANCY:
        yield f"`{kernel.name}` has an occupancy of at most {held[0]:.0%}, because of its {held[1]}."


def _occupancy(kernel: OwnKernel, chip: Chip) -> tuple[float, str]:
    """The share of a multiprocessor's threads that it can use, and what limits that."""
    lanes = -(-kernel.threads // WARP) * WARP
    blocks = {
        f"blocks of {kernel.threads} threads": chip.threads // max(lanes, 2 * WARP),
        f"{kernel.registers} registers a thread": chip.registers // max(1, kernel.registers * lanes),
        f"{kernel.shared_bytes} bytes of shared memory a block": chip.shared_bytes // max(1, kernel.shared_bytes),
        f"{kernel.blocks} blocks": -(-kernel.blocks // chip.multiprocessors),
    }
    cause = min(blocks, key=blocks.__getitem__)
    return blocks[cause] * kernel.threads / chip.threads, cause
