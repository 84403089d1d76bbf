"""The kernel languages: one module each, and those that other packages add through an entry point."""

import functools
from importlib.metadata import entry_points

from kernelbench_env.config import LANGUAGE_ENTRY_POINTS, ScoringSettings
from kernelbench_env.errors import InputError
from kernelbench_env.languages.base import KernelLanguage, LanguageEvents
from kernelbench_env.languages.cpp import Cpp
from kernelbench_env.languages.cuda import Cuda
from kernelbench_env.languages.cute import Cute
from kernelbench_env.languages.tilelang import TileLang
from kernelbench_env.languages.triton import Triton

__all__ = ["BUNDLED", "KernelLanguage", "LanguageEvents", "language_for", "language_named", "needed_device"]

BUNDLED: dict[str, KernelLanguage] = {each.name: each for each in (Cuda(), Triton(), TileLang(), Cute(), Cpp())}


@functools.cache
def language_named(name: str) -> KernelLanguage:
    if name in BUNDLED:
        return BUNDLED[name]
    for entry in entry_points(group=LANGUAGE_ENTRY_POINTS, name=name):
        try:
            language = entry.load()()
            if isinstance(language, KernelLanguage) and language.name == name and language.device in ("cuda", "cpu"):
                return language
        except Exception as error:  # loading runs another package's code
            raise InputError(f"language: cannot load {name} from {entry.value}: {error!r}") from None
        raise InputError(f"language: {entry.value} is not a KernelLanguage named {name}, for `cuda` or `cpu`.")
    raise InputError(f"language: {name} is not installed on this machine.")


def language_for(settings: ScoringSettings, gpu: bool) -> KernelLanguage:
    """The `language` setting, or the default for that kind of device."""
    return language_named(settings.language or (Cuda.name if gpu else Cpp.name))


def needed_device(settings: ScoringSettings) -> str | None:
    """`cuda` or `cpu`, or None where the language is left to the device."""
    return language_named(settings.language).device if settings.language else None
