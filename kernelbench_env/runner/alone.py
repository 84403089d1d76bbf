"""Running a submission under one of NVIDIA's tools, which needs a process that is not forked and holds no CUPTI.

It is the child of a runner, and so confined as that is.
"""

import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.device import Device
from kernelbench_env.harness.gradients import call_with_any_upstream
from kernelbench_env.harness.messages import MAX_EXAMINED_CHARS, Examine, Examined
from kernelbench_env.harness.workloads import sized
from kernelbench_env.languages import LanguageEvents, language_named
from kernelbench_env.runner.absent_gpu import cast
from kernelbench_env.runner.extensions import Extensions
from kernelbench_env.runner.loading import import_submission
from kernelbench_env.runner.tamper import switch_off_compile

ORDER_FILE, OUTPUT_FILE, FINISHED = "order.pickle", "examined.txt", "The submission has finished."
# After its first report, the sanitizer spends up to 20 s on the same fault in every other thread.
_WHOLE_REPORT = re.compile(r"^={9} {5}.*\n={9} *\n", re.MULTILINE)


def examine(order: Examine, folder: Path) -> Examined:
    beside_nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parent
    if not (tool := shutil.which(order.command[0]) or shutil.which(order.command[0], path=beside_nvcc)):
        return Examined(trouble="it is not installed on the scoring host.")
    (folder / ORDER_FILE).write_bytes(pickle.dumps(order))
    # Otherwise a tensor's neighbours in the allocator's block would pass for it.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if "memcheck" in order.command else None
    command, trouble, output = [tool, *order.command[1:], sys.executable, "-P", "-m", __name__], "", ""
    with (folder / OUTPUT_FILE).open("w") as sink, (folder / OUTPUT_FILE).open(errors="replace") as file:
        process = subprocess.Popen(command, stdout=sink, stderr=sink, env=variables)
        deadline = time.monotonic() + order.seconds
        while process.poll() is None and not _WHOLE_REPORT.search(output):
            if time.monotonic() > deadline:
                trouble = f"it took more than {order.seconds:g} s."
                break
            time.sleep(0.1)
            output += file.read(MAX_EXAMINED_CHARS - len(output))
        process.kill()
        output += file.read(MAX_EXAMINED_CHARS - len(output))
    if FINISHED not in output and not trouble:
        said = [line.strip("= ") for line in output.splitlines() if "error" in line.lower() and "SUMMARY" not in line]
        trouble = (said or ["the run ended early."])[0][:200]
    return Examined(output=output, trouble=trouble)


def _stop(_: object) -> NoReturn:
    sys.exit("Error: it asks for another build than when it was graded.")


def _run_kernel(_: str, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)


def main(order: Examine) -> None:
    device = Device("cuda", order.protocol, order.precision)
    switch_off_compile()
    language_named("triton").watch(LanguageEvents(lambda _: None, _run_kernel, lambda: None))
    Extensions(order.load.extensions, False, _stop, _run_kernel, lambda: None).install()
    imported, [blueprint] = import_submission(Path.cwd(), order.load.problem_source), order.load.blueprints
    model = imported.build(device, blueprint)[0]
    with torch.device(device.kind), sized(imported.problem, order.sizes):
        inputs = tree_map_only(torch.Tensor, lambda each: each.to(device.kind), list(imported.problem["get_inputs"]()))
    inputs = inputs if device.dtype == torch.float32 else cast(inputs, device.dtype)
    # The counters are of a second call, in which any kernel has been tuned.
    for counted in (False, True)[: 1 + ("ncu" in order.command)]:
        if counted:
            torch.cuda.profiler.start()  # type: ignore[no-untyped-call]
        call_with_any_upstream(model, inputs, blueprint.trained is not None)
        device.synchronize()
    print(FINISHED, flush=True)


if __name__ == "__main__":
    main(pickle.loads(Path(ORDER_FILE).read_bytes()))
