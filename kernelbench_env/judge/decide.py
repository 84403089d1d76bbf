"""How a speedup is decided: a pure function of the evidence. Imports no torch.

1. A series is the timed calls on one distribution of inputs. A model's time in it is the lower median of those calls:
   by default, the lesser of two. The series count equally, so a shortcut on one earns only its share. `speedup` is the
   ratio of the two models' mean times.
2. A runner reports its own times. The judge's clock, which runs around the whole call, caps what it can claim.
3. `own_speedup` is the ratio of the times for which the device was busy, where work that the submission left to a
   library costs at least what it cost the reference. It never exceeds `speedup`.
4. A measurement is invalid if the two clocks disagree, or if other work shared the device, which shows in the judge's
   looks: some fixed work before each draw. The judge then measures once more. If the clocks still disagree, its own
   counts. If the device is still shared, nothing is paid.
5. Each timed workload gets those figures, and the verdict's are their geometric means, so that no size dominates.
   An untimed one that the submission leaves to torch counts in its own figures as level with the reference.
"""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean, median, median_low
from typing import Any, NamedTuple

from kernelbench_env.verdict import Attribution, Evidence, Hotspot, Series, Status, Timing, Verdict, Workload, shown

SHORTEST_MS = 0.001
# How far a claim may fall below the judge's reading: the noise of a round on an idle host, and of the harness in it.
SLACK_MS, SLACK_OF_HARNESS = 0.4, 0.08
# The host's caches go cold while it waits for a long call, which the judge's clock sees and the device's does not.
COOLING_OF_CALL, MOST_COOLING_MS = 0.05, 0.6
# A look that took this many times as long as on an idle device met other work. One may also be a stall on the host.
CROWDED, STRAY_LOOKS = 1.15, 1
# A submission might tell that it is being profiled. Its timed calls are not paid far above its best profiled one.
MOST_ABOVE_PROFILE = 1.25
# Where an allocation lands differs between processes, and no number of calls in one process shows that.
LEAST_UNCERTAINTY = 0.003
WHOLE_SHARE = 0.99


class Times(NamedTuple):
    reference_ms: float
    kernel_ms: float


class Own(NamedTuple):
    """Of one workload."""

    by_device: float  # its own speedup, before the clock caps it
    share: float
    device_speedup: float
    charged: list[Times]


def decide(evidence: Evidence, **found: Any) -> Verdict:
    """Of a submission that was right on every call. `found` are those of the verdict's fields that no clock decides."""
    workloads, owns = zip(*(_workload(timing, evidence) for timing in evidence.timings), strict=True)
    names = ("speedup", "kernel_ms", "reference_ms", *["own_speedup"] * all(owns))
    figures = {name: _mean([getattr(workload, name) for workload in workloads]) for name in names}
    series = [series for timing in evidence.timings for series in timing.series]
    figures["uncertainty"] = _uncertainty([list(zip(s.reference_ms, s.claimed_ms, strict=True)) for s in series])
    feedback = "Correct. {kernel_ms:.4g} ms against the reference's {reference_ms:.4g} ms: a speedup of {speedup:.3g}."
    feedback = feedback.format_map(figures)
    if listed := workloads if any(workload.sizes for workload in workloads) else ():
        each = "; ".join(f"{workload.speedup:.3g} with {shown(workload.sizes)}" for workload in listed)
        feedback += f" Those are geometric means over the timed workloads, whose speedups are {each}."
    if all(owns):
        # The series' figures may differ for good reasons, so their scatter can only show that the clock's is too large.
        of_device = min(figures["uncertainty"], _uncertainty([own.charged for own in owns]))
        by_clock = any(workload.speedup <= own.by_device for workload, own in zip(workloads, owns, strict=True))
        figures["own_uncertainty"] = figures["uncertainty"] if by_clock else of_device
        figures["own_share"] = fmean(own.share for own in owns) * (taken := 1 - evidence.untaken)
        figures["own_speedup"] = min(figures["own_speedup"], figures["own_speedup"] ** taken)
        figures["device_speedup"] = _mean([own.device_speedup for own in owns])
        if figures["own_share"] < WHOLE_SHARE:
            left, several = found.get("left_to_torch", ()), len(workloads) > 1 or taken < 1
            feedback += _own_feedback(figures["own_share"], figures["own_speedup"], left, several)
    return Verdict(status=Status.CORRECT, feedback=feedback, evidence=evidence, workloads=listed, **figures, **found)


def is_valid(evidence: Evidence) -> bool:
    confirmed = (_is_confirmed(series, timing, evidence) for timing in evidence.timings for series in timing.series)
    return not was_crowded(evidence.looks) and all(confirmed)


def was_crowded(looks: Sequence[float]) -> bool:
    return sum(look > CROWDED for look in looks) > STRAY_LOOKS


def _workload(timing: Timing, evidence: Evidence) -> tuple[Workload, Own | None]:
    times = [_times(series, timing, evidence) for series in timing.series]
    reference_ms, kernel_ms = map(fmean, zip(*times, strict=True))
    speedup, own = reference_ms / kernel_ms, _own(timing, times, evidence.gpu)
    own_speedup = min(own.by_device, speedup) if own else None
    figures = {"speedup": speedup, "kernel_ms": kernel_ms, "reference_ms": reference_ms}
    return Workload(sizes=timing.sizes, own_speedup=own_speedup, **figures), own


def _times(series: Series, timing: Timing, evidence: Evidence) -> Times:
    confirmed = _is_confirmed(series, timing, evidence)
    kernel_ms = median_low(series.claimed_ms) if confirmed else _seen_ms(series, timing, evidence)
    return Times(
        max(median_low(series.reference_ms) - evidence.idle_ms, SHORTEST_MS),
        max(kernel_ms - evidence.idle_ms, timing.least_ms, SHORTEST_MS),
    )


def _is_confirmed(series: Series, timing: Timing, evidence: Evidence) -> bool:
    claimed_ms = median_low(series.claimed_ms)
    slack_ms = SLACK_MS + SLACK_OF_HARNESS * timing.harness_ms + min(COOLING_OF_CALL * claimed_ms, MOST_COOLING_MS)
    return claimed_ms >= _seen_ms(series, timing, evidence) - slack_ms


def _seen_ms(series: Series, timing: Timing, evidence: Evidence) -> float:
    """A call by the judge's clock. Waits for the core are left out, unless only the submission can have caused them."""
    rounds = zip(series.round_ms, series.waited_ms, strict=True)
    return median_low(ms - waited_ms * evidence.shared_core for ms, waited_ms in rounds) - timing.harness_ms


def _own(timing: Timing, times: Sequence[Times], gpu: bool) -> Own | None:
    """None under a protocol that pays by the clock alone."""
    profiled = [(series.profile, each) for series, each in zip(timing.series, times, strict=True) if series.profile]
    if not profiled:
        return None
    busy = [_busy(profile, each, gpu) for profile, each in profiled]
    charged = [Times(b.reference_ms, _charged_ms(profile, b)) for (profile, _), b in zip(profiled, busy, strict=True)]
    best_profile = max(p.reference_ms / _charged_ms(p, Times(p.reference_ms, p.kernel_ms)) for p, _ in profiled)
    by_device = min(_ratio(charged), MOST_ABOVE_PROFILE * best_profile)
    return Own(by_device, fmean(profile.share for profile, _ in profiled), _ratio(busy), charged)


def _busy(profile: Attribution, clock: Times, gpu: bool) -> Times:
    """A CPU is busy throughout. Profiling slows some GPU kernels, but none runs for longer than its call takes."""
    return Times(*map(min, clock, (profile.reference_ms, profile.kernel_ms))) if gpu else clock


def _charged_ms(profile: Attribution, busy: Times) -> float:
    """The profiles share out each model's busy time.

    Work left to a library costs the higher of what the submission spent on it and its price, which the reference spent.
    """
    theirs, ours = busy.reference_ms / profile.reference_ms, busy.kernel_ms / profile.kernel_ms
    return busy.kernel_ms + sum(max(0.0, price_ms * theirs - spent_ms * ours) for spent_ms, price_ms in profile.library)


def _mean(figures: Sequence[float]) -> float:
    return math.prod(figures) ** (1 / len(figures))


def _ratio(times: Sequence[Times]) -> float:
    return sum(each.reference_ms for each in times) / sum(each.kernel_ms for each in times)


def _uncertainty(groups: Sequence[Sequence[tuple[float, float]]]) -> float:
    """The median step between repeats of a ratio is about its standard deviation, and is deaf to a stall."""
    ratios = [[math.log(max(a, SHORTEST_MS) / max(b, SHORTEST_MS)) for a, b in group] for group in groups]
    steps = [abs(a - b) for group in ratios for a, b in itertools.pairwise(group)]
    return math.hypot(LEAST_UNCERTAINTY, median(steps or [math.inf]) / math.sqrt(sum(map(len, ratios))))


def _own_feedback(share: float, own_speedup: float, left_to_torch: Sequence[Hotspot], several: bool) -> str:
    left = ", ".join(f"{each.name} ({each.share:.0%})" for each in left_to_torch)
    mean, lead = (" on average over the workloads", ". At the largest, that is ") if several else ("", ": ")
    return (
        f" Only your own kernels are paid: they took over {share:.0%} of the reference's time{mean}, for a speedup of "
        f"{own_speedup:.3g}. The other {1 - share:.0%} is still in torch or other libraries{left and lead}{left}."
    )
