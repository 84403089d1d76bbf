"""The fast build of `load_inline` code. It gives the stock build's outcome, or raises NotUnderstood.

main.cpp is compiled against precompiled headers. So is the host half of cuda.cu, which leaves nvcc only the kernels.
Where that split is in doubt, nvcc compiles the whole file.
"""

import json
import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import TypeAdapter

from kernelbench_env.compiler import blame, diagnostics, flags
from kernelbench_env.compiler.cpp_text import (
    DIRECTIVE,
    Edit,
    NotUnderstood,
    closing,
    defined_macros,
    edited,
    includes,
    masked,
    words,
)
from kernelbench_env.compiler.diagnostics import Diagnostic
from kernelbench_env.compiler.flags import HostFlags
from kernelbench_env.compiler.prebuilt import NATIVE, Prebuilt, Vocabulary, Weight
from kernelbench_env.compiler.request import CUDA, MAIN, BuildRequest
from kernelbench_env.compiler.split import TORCH_HEADER, TORCH_WORD, Halves
from kernelbench_env.compiler.toolchain import Toolchain
from kernelbench_env.compiler.workshop import FAST_BYTES, LIGHT_BYTES, Workshop, undefined_symbols

logger = logging.getLogger(__name__)

Errors = tuple[Diagnostic, ...]

_MAX_CHARS = 200_000  # reading the code competes with the event loop
_MAX_FLAG_CHARS = 10_000  # a command that is too long to start would read as the host's fault
_HALVES = TypeAdapter(Halves)
_WHOLE_OF_TORCH = {"torch/extension.h", "torch/torch.h"}
_COVERED_BY_LIGHT = _WHOLE_OF_TORCH | {"torch/all.h", "torch/types.h", "ATen/ATen.h"}


class CompileError(Exception):
    """Errors that are surely the submission's."""

    def __init__(self, errors: Errors) -> None:
        self.errors = errors


@dataclass(frozen=True)
class BuildPlan:
    """All that can be decided without a compiler."""

    files: dict[str, str]
    main_flags: HostFlags
    link_flags: list[str]
    nvcc_flags: tuple[str, ...] = ()
    nvcc_includes: tuple[str, ...] = ()


def plan(request: BuildRequest, toolchain: Toolchain) -> BuildPlan:
    if request.sources or not request.implicit_headers:
        raise NotUnderstood("the submission chooses its own files or headers")
    files = request.files()
    if sum(map(len, files.values())) > _MAX_CHARS:
        raise NotUnderstood("very long sources")
    if sum(map(len, request.cflags + request.cuda_cflags + request.ldflags + request.include_paths)) > _MAX_FLAG_CHARS:
        raise NotUnderstood("very long flags")
    if any(re.search(r"\r(?!\n)|\\\r|\x00", text) for text in files.values()):
        raise NotUnderstood("unusual line ends")
    paths = flags.include_flags(request.include_paths)
    main_flags = flags.host_flags(paths + request.cflags, toolchain.cpp.cflags)
    link_flags = flags.link_flags(request.ldflags)
    if CUDA not in files:
        return BuildPlan(files, main_flags, link_flags)
    if not request.with_cuda or toolchain.cuda is None:
        raise NotUnderstood("CUDA sources without CUDA")
    nvcc_flags = paths + flags.nvcc_flags(request.cuda_cflags, toolchain.cuda.cuda_cflags)
    nvcc_includes = tuple(flag for flag in nvcc_flags if flag.startswith("-I/"))
    return BuildPlan(
        files, main_flags, link_flags, tuple(f for f in nvcc_flags if f not in nvcc_includes), nvcc_includes
    )


def _split(shop: Workshop, text: str) -> Halves:
    """In a process of its own, like a compiler, and so under the build's deadline and memory limit."""
    shop.write("whole.cu", text)
    result = shop.run([sys.executable, "-P", "-m", Halves.__module__, "whole.cu", "split.json"], LIGHT_BYTES)
    if not result.ok:
        raise ValueError(result.output)
    answer = json.loads((shop.folder / "split.json").read_bytes())
    if "doubt" in answer:
        raise NotUnderstood(answer["doubt"])
    if "unbalanced" in answer:
        raise _unbalanced(answer["unbalanced"], answer["position"], text)
    return _HALVES.validate_python(answer)


def _unbalanced(message: str, position: int, text: str) -> Exception:
    """No compiler accepts it, unless the preprocessor drops or supplies a bracket."""
    for directive in DIRECTIVE.finditer(masked(text)):
        uneven = any(directive[0].count(a) != directive[0].count(b) for a, b in ("()", "[]", "{}"))
        if directive["word"].startswith("if") or (directive["word"] == "define" and (uneven or "..." in directive[0])):
            return NotUnderstood("brackets that depend on the preprocessor")
    if re.search(r"<%|%>|<:(?!:)|:>|\\\n", DIRECTIVE.sub("", masked(text))):
        return NotUnderstood("digraphs or spliced lines")
    return CompileError((Diagnostic(text=message, file=CUDA, line=text.count("\n", 0, position) + 1),))


def _gist(error: Diagnostic) -> tuple[object, ...]:
    """The compiler's suggestion depends on which names the header has declared."""
    return error.file, error.line, error.text.partition("; did you mean")[0]


class FastBuild:
    def __init__(self, shop: Workshop, request: BuildRequest, toolchain: Toolchain, prebuilt: Prebuilt) -> None:
        self._shop = shop
        self._request = request
        self._toolchain = toolchain
        self._prebuilt = prebuilt
        self._commands = toolchain.cuda if request.with_cuda and toolchain.cuda else toolchain.cpp
        self._name = f"-DTORCH_EXTENSION_NAME={request.module_name}"
        self._plan = plan(request, toolchain)
        self._nvcc = [toolchain.nvcc, self._name, *self._plan.nvcc_flags]
        self._vocabulary = prebuilt.vocabulary(shop.job)
        self._objects: list[str] = []

    def run(self) -> None:
        """Leaves the library in the workshop, under the module's name, or raises CompileError or NotUnderstood."""
        if CUDA not in self._plan.files:
            self._main()
        else:
            try:
                self._in_halves()
            except NotUnderstood as doubt:
                logger.debug("%s is not split: %s", self._request.name, doubt)
                self._objects.clear()
                self._main()  # first, since it is quick and may hold a sure error
                self._whole()
            else:
                self._main()
        self._link()

    def _in_halves(self) -> None:
        """Without the submission's include paths: a library there may do something else when g++ reads it."""
        options = flags.passed_to_host(self._request.cuda_cflags, self._commands.cuda_cflags)
        halves = _split(self._shop, self._plan.files[CUDA])
        # The host object says which template kernels are needed. Otherwise a kernel's errors matter most.
        steps: list[Callable[[], None]] = [lambda: self._device_half(halves), lambda: self._host_half(halves, options)]
        doubts = []
        for step in reversed(steps) if halves.has_templates else steps:
            try:
                step()
            except NotUnderstood as doubt:
                doubts.append(doubt)  # the other half may still hold a sure error, and spare the slow build
            except CompileError as failure:
                if self._plan.nvcc_includes:
                    raise NotUnderstood("the code may need its include paths") from failure
                raise
        if doubts:
            raise doubts[0]
        self._check_joined(halves)

    def _whole(self) -> None:
        """As the stock build compiles it, so any error is sure."""
        for name, text in self._plan.files.items():
            self._shop.write(name, text)
        result = self._shop.run([*self._nvcc, *self._plan.nvcc_includes, "-c", CUDA, "-o", "whole.o"])
        if not result.ok:
            errors = diagnostics.parse(result.output, self._plan.files)
            raise CompileError(errors) if diagnostics.names_an_error(result.output) else NotUnderstood(errors[0].text)
        self._objects.append("whole.o")

    def _main(self) -> None:
        errors = self._host_code(MAIN, self._plan.files[MAIN], "", self._plan.main_flags)
        if errors:
            # The stock build gives g++ this same text, but an error with no line may come from how we called it.
            raise CompileError(errors) if errors[0].file else NotUnderstood(errors[0].text)

    def _host_half(self, halves: Halves, options: HostFlags) -> None:
        code = masked(halves.host)
        prelude = _host_prelude(halves.host)
        has_everything = any(match["header"] in _WHOLE_OF_TORCH for match in includes(halves.host))
        if not has_everything and re.search(r"\bPy[A-Z_]|PYBIND11|\bpy::|parallel_|_num_threads", code):
            raise NotUnderstood("the .cu file may lack a header")
        errors = self._host_code(CUDA, halves.host, prelude, options, has_everything)
        if errors:
            sure = blame.holds_under_nvcc(errors[0], halves, self._prebuilt.nvcc_words(self._shop.job))
            raise CompileError(errors) if sure else NotUnderstood(errors[0].text)

    def _host_code(self, file: str, text: str, prelude: str, options: HostFlags, may_use_full: bool = True) -> Errors:
        """Compiles with the lightest header that will do. Returns errors only if the full header has the first."""
        start = f'{prelude}#line 1 "{file}"\n'
        light = edited(text, [(m.start(), m.end(), "") for m in includes(text) if m["header"] in _COVERED_BY_LIGHT])
        light = with_light_binding(light, self._request.module_name)
        code = masked(light)
        if not (words(code) - defined_macros(code)) & self._vocabulary.beyond_light:
            errors = self._gxx(file, start + light, "light", options)
            if not errors or blame.holds_with_full_header(errors[0], self._vocabulary):
                return errors
            # Broken code should not wait for the full header's templates, or for it to be precompiled with its flags.
            up_to_an_error = HostFlags((), (*options.others, "-Wfatal-errors"))
            is_the_build = may_use_full and not options.codegen
            checked = self._gxx(file, start + text, "full", up_to_an_error, "-c" if is_the_build else "-fsyntax-only")
            if checked and _gist(checked[0]) == _gist(errors[0]):
                return errors
            if is_the_build and not checked:
                return ()
        if may_use_full:
            return self._gxx(file, start + text, "full", options)
        # Only the headers that it names show whether it lacks one.
        if not self._gxx(file, start + text, None, options):
            return ()
        if errors := self._gxx(file, start + text, "full", options):
            return errors
        raise NotUnderstood("the .cu file may lack a header")

    def _gxx(self, file: str, text: str, weight: Weight | None, options: HostFlags, action: str = "-c") -> Errors:
        header = ["-include", str(self._prebuilt.header(self._shop.job, weight, options.codegen))] if weight else []
        source, output = f"{file}.host.cpp", f"{file}.host.o"
        self._shop.write(source, text + "\n")
        command = [self._toolchain.cxx, self._name, *self._commands.cflags, *options.codegen, *options.others]
        command += [*header, "-fmax-errors=8", action, source, "-o", output]
        # The submission's macros can keep g++ from using the precompiled header, and its includes can add to that.
        heavy = weight != "light" or any(re.match(r"-[DU](?!__CUDA_NO_)", flag) for flag in options.others)
        heavy = heavy or any(TORCH_HEADER.match(match["header"]) for match in includes(text))
        result = self._shop.run(command, FAST_BYTES if heavy else LIGHT_BYTES)
        if result.ok and action == "-c":
            self._objects.append(output)
        return () if result.ok else diagnostics.parse(result.output, self._plan.files)

    def _device_half(self, halves: Halves) -> None:
        text = halves.device + "\n" + (self._instantiations(halves) if halves.has_templates else "")
        prelude = _device_prelude(text, self._vocabulary)
        self._shop.write("device.cu", f'{prelude}#line 1 "{CUDA}"\n{text}')
        command = [*self._nvcc, "-c", "device.cu", "-o", "device.o"]
        if tuple(map(int, (self._toolchain.nvcc_version or "0").split("."))) >= (12, 8):
            command.append("-static-global-template-stub=false")  # or the host half could not link to them
        result = self._shop.run(command, FAST_BYTES)
        if not result.ok:
            errors = diagnostics.parse(result.output, self._plan.files)
            sure = blame.holds_with_host_half(errors[0], halves, text)
            raise CompileError(errors) if sure else NotUnderstood(errors[0].text)
        self._objects.append("device.o")

    def _instantiations(self, halves: Halves) -> str:
        """Takes each needed kernel's address. An explicit instantiation would have to repeat its attributes."""
        wanted = undefined_symbols(self._shop, f"{CUDA}.host.o", "--demangle") or []
        template = re.compile(rf"void (?:\w+::)*(?:{'|'.join(halves.kernels)})(?=<)")
        lines = []
        for index, symbol in enumerate(wanted):
            if name := template.match(symbol):
                end = closing(symbol, name.end())
                lines.append(f"void (*kbe_instance_{index}){symbol[end:]} = {symbol[len('void ') : end]};\n")
        return "".join(lines)

    def _link(self) -> None:
        job, library = self._shop.job, f"{self._request.module_name}.so"
        objects = [*sorted(self._objects, key="device.o".__eq__), str(self._prebuilt.binding(job))]
        stubs = [f"-L{self._prebuilt.link_stubs(job)}", "-Wl,--no-as-needed"]
        libraries = [*self._plan.link_flags, *self._commands.ldflags]
        result = self._shop.run([self._toolchain.cxx, *objects, *stubs, *libraries, "-o", library])
        if not result.ok:
            raise NotUnderstood(diagnostics.parse(result.output, {})[0].text)

    def _check_joined(self, halves: Halves) -> None:
        if not self._shop.run([self._toolchain.cxx, "-r", "-nostdlib", *self._objects, "-o", "joined.o"]).ok:
            raise NotUnderstood("the halves clash")
        missing = undefined_symbols(self._shop, "joined.o", "--demangle") or []
        names = halves.kernels | halves.device_names
        if any(
            (name := re.match(r"(?:void )?(?:(?!at::|c10::|std::)\w+::)*(\w+)[<(]", s)) and name[1] in names
            for s in missing
        ):
            raise NotUnderstood("the halves do not link up")


_HALF = r"\bhalf2?\b|__half|2half|bfloat16"
_HALF_HEADERS = ("cuda_fp16.h", "cuda_bf16.h")
# Each costs nvcc time, so a kernel gets it only if it mentions something of the kind.
_DEVICE_HEADERS = {
    _HALF: _HALF_HEADERS,
    r"\bstd\b": ("algorithm", "limits", "type_traits", "utility"),
    r"\bCU[a-z_]|\bCUDA_VERSION\b": ("cuda.h",),
    r"\b(?:Half|BFloat16)\b": ("c10/util/Half.h", "c10/util/BFloat16.h"),
    r"\bC10_(?!CUDA_)|\bCUDA_KERNEL_ASSERT\b": ("c10/macros/Macros.h",),
    r"TensorAccessor": ("ATen/core/TensorAccessor.h",),
    r"\bacc_type\b": ("ATen/AccumulateType.h",),
}
_NAMESPACES = "namespace c10 {} namespace at { using namespace c10; } namespace torch { using namespace at; }\n"


def _host_prelude(text: str) -> str:
    """Each half of a split .cu file needs what torch's headers and nvcc would have declared."""
    return NATIVE["host.h"] + (_including(_HALF_HEADERS) if re.search(_HALF, masked(text)) else "")


def _device_prelude(text: str, vocabulary: Vocabulary) -> str:
    code = masked(text)
    visible = DIRECTIVE.sub("", code)
    used = words(visible)
    for directive in DIRECTIVE.finditer(code):
        # A macro that only the host code uses, such as CHECK_INPUT, may mention anything.
        defines = defined_macros(directive[0])
        for_host_only = defines and not defines & used and TORCH_WORD.search(directive[0])
        if directive["word"] != "include" and not for_host_only:
            visible += f"\n{directive[0]}"
    for name in (words(visible) & vocabulary.beyond_device) - defined_macros(code):
        if not name.startswith(("C10_", "CUDA_KERNEL_ASSERT")):
            raise NotUnderstood(f"a kernel uses the macro {name}")
    headers = "".join(_including(names) for pattern, names in _DEVICE_HEADERS.items() if re.search(pattern, visible))
    return NATIVE["device.h"] + headers + (_NAMESPACES if re.search(r"\b(?:at|torch)::", visible) else "")


def _including(headers: tuple[str, ...]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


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
