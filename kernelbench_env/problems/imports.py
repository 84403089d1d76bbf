"""Where the modules that a problem imports are, found without importing them."""

import ast
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from kernelbench_env.confinement import host_paths


def installed_folders() -> list[Path]:
    """Those from which a confined problem can import, apart from the standard library's."""
    shown = [path for path in host_paths.import_paths() if path in host_paths.toolchain_paths()]
    return [*shown, *host_paths.package_folders()]


def hidden_folders() -> list[Path]:
    """Those on PYTHONPATH that hold the user's own files, and so are hidden from a confined problem."""
    return [path for path in host_paths.import_paths() if path not in host_paths.toolchain_paths()]


def is_installed(module: str, folders: Iterable[Path]) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or PathFinder.find_spec(package, list(map(str, folders))) is not None


def located(module: str, folders: Iterable[Path]) -> Path | None:
    """Its source file, or the folder of a package that has no `__init__.py`."""
    places = [folder.joinpath(*module.split(".")) for folder in folders]
    files = [file for place in places for file in (place / "__init__.py", place.with_name(f"{place.name}.py"))]
    return next(filter(Path.is_file, files), None) or next(filter(Path.is_dir, places), None)


def absolute(statement: ast.ImportFrom, package: str) -> str:
    """The module that it imports from, where it stands in `package`. Empty for the folder above all packages."""
    parts = package.split(".") if package and statement.level else []
    return ".".join(filter(None, [*parts[: max(0, len(parts) - statement.level + 1)], statement.module]))


def package_of(module: str, file: Path) -> str:
    return module if file.name == "__init__.py" else module.rpartition(".")[0]
