"""What an object file or library expects others to define."""

import re
from collections.abc import Collection

from kernelbench_env.build.process import MAX_OUTPUT_BYTES, Workshop


def undefined(shop: Workshop, file: str, *options: str) -> list[str] | None:
    """None if the file is not an object file, or if the list may have been cut short."""
    result = shop.run(["nm", "--undefined-only", *options, f"./{file}"])
    if not result.ok or len(result.output) > MAX_OUTPUT_BYTES // 2:
        return None
    return re.findall(r"^\s+[Uwv] ([^@\n]+)", result.output, re.MULTILINE)


def named(symbols: Collection[str], functions: Collection[str]) -> list[str]:
    """Those of `functions` that are among the mangled symbols as C++ functions outside any namespace."""
    prefixes = {f"_Z{len(name)}{name}": name for name in functions}
    return [name for prefix, name in prefixes.items() if any(symbol.startswith(prefix) for symbol in symbols)]
