"""What is added to a decided verdict: the workloads at fault, what limits the speed, and the tools' findings."""

from dataclasses import replace

import torch

from kernelbench_env.harness.gauges import Ceilings
from kernelbench_env.harness.messages import Examine
from kernelbench_env.judge.advice import Chip, Limits, advice
from kernelbench_env.judge.examination import Examiner
from kernelbench_env.judge.sibling import Sibling
from kernelbench_env.judge.spares import Spares
from kernelbench_env.judge.suite import Suite
from kernelbench_env.verdict import Protocol, Status, Verdict, shown

WORKLOADS_SHOWN = 3


def where_it_failed(sibling: Sibling, suite: Suite, status: Status) -> str:
    sizes = sibling.bench.reference.sizes
    if not (sizes and sibling.has_called) or status is Status.NO_KERNEL:
        return ""
    if sibling.bench in suite.stated:
        return f"With {shown(sizes)}: "
    return f"It is right at the stated sizes, but not with {shown(sizes)}. "


def where_torch_does_all(sibling: Sibling) -> str:
    """Of the untimed workloads, which lower the pay without showing in its figures for the timed ones."""
    untaken = sibling.untaken
    named = "; ".join(shown(bench.reference.sizes) for bench in untaken[:WORKLOADS_SHOWN])
    more = f"; and {len(untaken) - WORKLOADS_SHOWN} more" * (len(untaken) > WORKLOADS_SHOWN)
    return f" It leaves all the work to torch with {named}{more}." if untaken else ""


def what_limits(verdict: Verdict, sibling: Sibling, suite: Suite, ceilings: Ceilings) -> str:
    """At its largest timed workload."""
    bench, chip = suite.timed[-1], None
    if suite.device.is_gpu:
        card = torch.cuda.get_device_properties(0)
        chip = Chip(
            card.multi_processor_count, card.max_threads_per_multi_processor, card.shared_memory_per_multiprocessor
        )
    kernel_ms = (verdict.workloads[-1] if verdict.workloads else verdict).kernel_ms or 0.0
    limits = Limits(ceilings.limit_ms(bench.moved_bytes), bench.limit_ms(ceilings), bench.alone_ms)
    profiles = [each.submission for each in sibling.tallies[bench].comparisons.values()]
    steadiest = min(profiles, key=lambda profile: profile.total_ms, default=None)
    said = advice(kernel_ms, steadiest, limits, chip, sibling.job.extensions)
    return f" At the largest workload:{said}" if said and len(suite.timed) > 1 else said


def findings(verdict: Verdict, sibling: Sibling, suite: Suite, spares: Spares, protocol: Protocol) -> str:
    """At the workload that failed, or else the largest."""
    if not suite.device.is_gpu:
        return "compute-sanitizer and Nsight Compute need a GPU, so the feedback is all that is known."
    reference = (sibling.bench if sibling.failure else suite.timed[-1]).reference
    load = replace(sibling.load, blueprints=(sibling.load.blueprints[suite.builds.index(reference.build)],))
    spares.await_ends()
    torch.cuda.empty_cache()
    return Examiner(spares, sibling.job, Examine(load, reference.sizes, protocol, suite.device.precision)).findings(
        verdict
    )
