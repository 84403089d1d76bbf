"""Asking compute-sanitizer and Nsight Compute about a submission, in a runner, between batches. Imports no torch."""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace

from kernelbench_env.compiler import diagnostics
from kernelbench_env.harness.messages import Examine, Examined, Extension
from kernelbench_env.judge.jobs import Job
from kernelbench_env.judge.runners import BuildLost, Disturbed, Rejected
from kernelbench_env.judge.spares import Spares
from kernelbench_env.submission import SUBMISSION_FILE
from kernelbench_env.verdict import Status, Verdict

TOOL_SECONDS, GRACE_SECONDS = 40.0, 10.0
SANITIZER_LINES = 7
_KERNELS = re.compile(
    r"(?:\.jit\b.{0,200}\n(?:[ \t]*@.{0,200}\n){0,4}[ \t]*def"
    r"|__global__(?:\s+(?:void|static|inline|__\w+\s*\([^)]{0,80}\))){1,4})\s*(\w+)"
)
_PLACE = re.compile(r"(?:\+0x\w+)? in (?:\S*/)?([\w.+-]+):(\d{1,7})")
_FAULT = re.compile(r"(Invalid|Error: Race|Warning: Race|Stack overflow|Illegal|Misaligned|Out-of-range|Hardware)")
_METRICS = {
    "memory": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "compute": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "loads": "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
    "stores": "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct",
    "conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "shared": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "lanes": "smsp__thread_inst_executed_per_inst_executed.ratio",
}


class Examiner:
    """`order` says what to run, and lacks only the tool's command."""

    def __init__(self, spares: Spares, job: Job, order: Examine) -> None:
        self._spares, self._job, self._order, self._code = spares, job, order, job.code or ""

    def findings(self, verdict: Verdict) -> str:
        """A fault's cause, or what limits a correct kernel. A person gets both."""
        if not verdict.launched or not (kernels := list(dict.fromkeys(_KERNELS.findall(self._code)))):
            return "There is no CUDA or Triton kernel of its own to examine."
        found = []
        if verdict.status in (Status.RUNTIME_ERROR, Status.WRONG) or self._job.depth == "debug":
            found.append(self._sanitize(kernels))
        if verdict.status is Status.CORRECT:
            costliest = [spot.name for spot in verdict.hotspots if spot.name in kernels] or kernels
            found.append(self._count(costliest[0]))
        return "\n".join(found)

    def _sanitize(self, kernels: Sequence[str]) -> str:
        only = ["--report-api-errors", "no"] + [word for name in kernels for word in ("--kernel-name", f"kns={name}")]
        for tool in ("memcheck", "racecheck"):
            command = ("compute-sanitizer", "--tool", tool, "--print-limit", "1", "--show-backtrace", "device", *only)
            ran = self._run(command)
            if fault := sanitizer_fault(ran.output, self._code, self._job.extensions):
                return f"compute-sanitizer ({tool}): {fault}"
            if ran.trouble:
                return f"compute-sanitizer ({tool}) could not examine it: {ran.trouble}"
        return "compute-sanitizer finds no illegal access, and no race in shared memory, on the problem's own inputs."

    def _count(self, kernel: str) -> str:
        command = ("ncu", "--csv", "--clock-control", "none", "--profile-from-start", "off", "--launch-count", "1")
        ran = self._run((*command, "--kernel-name", kernel, "--metrics", ",".join(_METRICS.values())))
        if said := counters_in_words(ran.output):
            return f"Nsight Compute, on `{kernel}`: {said}"
        refusal = re.search(r"==ERROR== (.{1,200})", ran.output)
        return f"Nsight Compute could not examine it: {refusal[1] if refusal else ran.trouble or 'it saw no launch.'}"

    def _run(self, command: tuple[str, ...]) -> Examined:
        runner = self._spares.take()
        try:
            load = replace(self._order.load, extensions=runner.hand_over(self._code, self._job.extensions))
            runner.send(replace(self._order, load=load, command=command, seconds=TOOL_SECONDS))
            runner.expect(TOOL_SECONDS + GRACE_SECONDS)
            reply = runner.reply()
        except (Rejected, Disturbed, BuildLost) as failure:
            return Examined(trouble=str(failure)[:200])
        finally:
            self._spares.retire(runner)
        return reply if isinstance(reply, Examined) else Examined(trouble="it gave no result.")


def sanitizer_fault(output: str, code: str, extensions: Sequence[Extension]) -> str:
    """Its first report, at the submission's own line numbers."""
    lines = [line.lstrip("=").strip() for line in output.splitlines() if line.startswith("=========")]
    start = next((n for n, line in enumerate(lines) if _FAULT.match(line)), len(lines))
    report = " ".join("\n".join(lines[start : start + SANITIZER_LINES]).partition("\n\n")[0].split())
    files = {name: text for extension in extensions for name, text in extension.files}

    def placed(match: re.Match[str]) -> str:
        name, line, own = match[1], int(match[2]), code.split("\n")
        number = line if name == SUBMISSION_FILE else diagnostics.line_in(code, files.get(name, ""), line)
        if not number or number > len(own):
            return f" in {name}:{line}"
        return f", line {number} (`{own[number - 1].strip()[:160]}`)"

    return re.sub(r"(?: at| to)? 0x\w+", "", _PLACE.sub(placed, report))


def counters_in_words(output: str) -> str:
    rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    values = {row.get("Metric Name"): (row.get("Metric Value") or "").replace(",", "") for row in rows}
    read = {
        name: float(text)
        for name, metric in _METRICS.items()
        if re.fullmatch(r"\d+(\.\d+)?", text := values.get(metric, ""))
    }
    if not {"memory", "compute", "occupancy"} <= read.keys():
        return ""
    said = "it uses {memory:.0f}% of the memory bandwidth and {compute:.0f}% of the compute rate".format_map(read)
    said += f", at an occupancy of {read['occupancy']:.0f}%."
    for kind in ("loads", "stores"):
        if 0 < read.get(kind, 0) < 60:
            said += f" Its {kind} are not coalesced: they use {read[kind]:.0f}% of the bytes that they move."
    if (share := read.get("conflicts", 0) / (read.get("shared") or 1)) > 0.25:
        said += f" Bank conflicts take {share:.0%} of its time in shared memory."
    if read.get("lanes", 32) < 20:
        said += f" On average, only {read['lanes']:.0f} of a warp's 32 threads are active."
    return said
