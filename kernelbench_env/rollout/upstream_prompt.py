"""KernelBench's own one-shot prompt, put together from the files of a checkout or package. None of its code is run."""

import importlib.util
import os
import tomllib
from pathlib import Path

from kernelbench_env.errors import InputError
from kernelbench_env.system.resources import read_text

INSTALLED = "installed"

_TEXTS = "prompts.toml"
_IN_CHECKOUT = "src/kernelbench/prompts"


def prompts_folder(upstream: str) -> Path:
    if upstream == INSTALLED:
        spec = importlib.util.find_spec("kernelbench")
        if not (roots := [Path(place) for place in (spec and spec.submodule_search_locations) or ()]):
            raise InputError("env.upstream_prompt: the kernelbench package is not installed. Name a checkout instead.")
    else:
        roots = [Path(os.path.expanduser(upstream))]
    for folder in (root / inner for root in roots for inner in (_IN_CHECKOUT, "prompts")):
        if os.path.isfile(folder / _TEXTS):
            return folder
    raise InputError(f"env.upstream_prompt: {roots[0]} has neither {_IN_CHECKOUT}/{_TEXTS} nor prompts/{_TEXTS}.")


class UpstreamPrompt:
    def __init__(self, upstream: str, language: str, precision: str) -> None:
        self.path = prompts_folder(upstream) / _TEXTS
        try:
            self._read(language, "fp32" if precision == "tf32" else precision)  # upstream has no name for TF32
            self.text("")
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"Cannot make a prompt from {self.path}: {type(error).__name__}: {error}. "
                "Its layout must be that of KernelBench's commit 423217d."
            ) from error

    def text(self, source: str) -> str:
        return self._template.format(ref_arch_src=source, **self._values).strip() + "\n"

    def _read(self, language: str, precision: str) -> None:
        texts = tomllib.loads(read_text(self.path))
        if language not in texts["backends"]:
            raise InputError(f"KernelBench has no prompt for {language}, only for {', '.join(texts['backends'])}.")
        backend, shared, blocks = texts["backends"][language], texts["shared"], texts["templates"]["common"]
        named = {"backend_display": backend["backend_display"]}
        problem, solution = (
            read_text(self.path.parent / name.removeprefix(f"{_IN_CHECKOUT}/"))
            for name in (
                backend.get("few_shot_example_arch", shared["few_shot_example_arch"]),
                backend["one_shot_new_arch"],
            )
        )
        example = named | {"example_label": "Example:", "input_code": problem, "output_code": solution}
        self._values = named | {
            "precision_display": texts["precision"][precision]["precision_display"],
            "examples_intro": blocks["example_intro_one_shot"].strip().format(**named),
            "examples_entries": blocks["example_entry_template"].strip().format(**example).strip(),
        }
        parts = texts["options"]["one_shot"]["components"]
        self._template = "\n".join(shared[part] if part in shared else blocks[part].strip() + "\n" for part in parts)
