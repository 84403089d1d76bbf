"""The stock build: torch's own `load_inline` or `load`, confined. It decides whatever the fast path cannot."""

import json
import re
from typing import Any

from kernelbench_env.compiler import diagnostics
from kernelbench_env.compiler.diagnostics import Diagnostic
from kernelbench_env.compiler.request import BuildRequest
from kernelbench_env.compiler.toolchain import driver_command
from kernelbench_env.compiler.torch_driver import STARTED
from kernelbench_env.compiler.workshop import Workshop
from kernelbench_env.errors import HostError

_TOOLKIT_LIBRARY = re.compile(r"cannot find -l(c10|c10_cuda|torch|torch_cpu|torch_cuda|torch_python|cudart)\b(?![.-])")


def build(shop: Workshop, request: BuildRequest) -> tuple[Diagnostic, ...]:
    """Leaves the library in the workshop, under the module's name, or returns the errors."""
    arguments: dict[str, Any] = {
        "name": request.module_name,
        "extra_cflags": request.cflags,
        "extra_cuda_cflags": request.cuda_cflags,
        "extra_ldflags": request.ldflags,
        "extra_include_paths": request.include_paths,
        "with_cuda": request.with_cuda,
    }
    if request.sources:
        for name, text in request.files().items():
            shop.write(f"sources/{name}", text)
        arguments["sources"] = [f"sources/{name}" for name, _ in request.sources]
    else:
        arguments |= {
            "cpp_sources": request.cpp_source,
            "cuda_sources": request.cuda_source,
            "functions": None if request.functions is None else dict(request.functions),
            "with_pytorch_error_handling": request.error_handling,
            "no_implicit_headers": not request.implicit_headers,
        }
    shop.write(
        "call.json", json.dumps({"function": "load" if request.sources else "load_inline", "arguments": arguments})
    )
    result = shop.run(driver_command(shop, "build"))
    if result.ok:
        return ()
    before, started, output = result.output.partition(STARTED)
    if not started:
        raise HostError(f"This host cannot start torch's extension builder:\n{before[-1000:]}")
    # The submission's own flags could hide a library that is there.
    if not request.ldflags and (missing := re.search(rf"^\S*ld: {_TOOLKIT_LIBRARY.pattern}", output, re.MULTILINE)):
        raise HostError(f"This host's linker cannot find lib{missing[1]}.")
    return diagnostics.parse(output, request.files())
