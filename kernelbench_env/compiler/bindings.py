"""Rewrites a plain PYBIND11_MODULE block to use native/binding.h, which compiles in a fraction of the time."""

import re

from kernelbench_env.compiler.cpp_text import Edit, closing, edited, masked

_MODULE = re.compile(r"\bPYBIND11_MODULE\s*\(\s*(?P<name>\w+)\s*,\s*(?P<variable>\w+)\s*\)\s*\{")
_DEFINITION = re.compile(
    r"""\s*(?P<variable>\w+)\.def\s*\(\s*(?P<name>"[ ]+")\s*,\s*
        (?:torch::wrap_pybind_function\((?P<wrapped>[\w:]+)\)|(?P<plain>&?\s*[\w:]+))\s*
        (?:,\s*(?P<doc>"[ ]*")\s*)?\)\s*;""",
    re.VERBOSE,
)


def with_light_binding(text: str, module_name: str) -> str:
    """Returns `text` unchanged unless its module does nothing but define functions, each under its own name."""
    code = masked(text)
    module = _MODULE.search(code)
    if module is None:
        return text
    name = module_name if module["name"] == "TORCH_EXTENSION_NAME" else module["name"]
    opening = f'extern "C" PyObject* PyInit_{name}() {{ const kbe_binding::Function kbe_functions[] = {{'
    edits: list[Edit] = [(module.start(), module.end(), opening)]
    names, position = [], module.end()
    while (found := _DEFINITION.match(code, position)) and found["variable"] == module["variable"]:
        names.append(text[found.start("name") : found.end("name")])
        doc = text[found.start("doc") : found.end("doc")] if found["doc"] else '""'
        target, torch_errors = found["wrapped"] or found["plain"], "true" if found["wrapped"] else "false"
        binding = f"kbe_binding::bind({target}, {names[-1]}, {doc}, {torch_errors}),"
        edits.append((found.start("variable"), found.end(), binding))
        position = found.end()
    if not names or len(set(names)) < len(names) or not code[position:].lstrip().startswith("}"):
        return text
    end = closing(code, module.end() - 1)
    edits.append((end - 1, end, f'}}; return kbe_binding::make_module("{name}", kbe_functions, {len(names)}); }}'))
    return edited(text, edits)
