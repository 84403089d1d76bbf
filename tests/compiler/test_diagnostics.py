from kernelbench_env.compiler.diagnostics import parse, render

FILES = {"cuda.cu": "#include <x>\nvoid a() {\n  f(1);\n}\nvoid b() {\n  f(1);\n}"}
PYTHON = 'import torch\n\nsource = f"""\nvoid a() {{\n  f(1);\n}}\nvoid b() {{\n  f(1);\n}}"""\n'


def test_a_repeated_line_is_told_apart_by_its_neighbours():
    errors = parse('/tmp/private/cuda.cu(6): error: identifier "f" is undefined\n', FILES)
    assert render(errors, FILES, PYTHON) == 'line 8: error: identifier "f" is undefined\n    f(1);'


def test_text_that_is_not_in_the_python_file_keeps_its_own_place():
    errors = parse("cuda.cu:3:3: error: no\n", FILES)
    assert render(errors, FILES, "source = make()").startswith("cuda.cu:3: error: no")


def test_an_error_in_a_header_is_placed_at_the_line_that_led_to_it():
    output = "cuda.cu:3:4:   required from here\n/opt/torch/a.h:70:8: error: no match in /opt/torch/b.h\n"
    assert render(parse(output, FILES), FILES, PYTHON) == "line 5: error: no match in b.h\n    f(1);"


def test_the_message_is_short_and_free_of_commands():
    output = "FAILED: x.o\n[1/3] g++ -I/opt/error: x\n" + "".join(f"cuda.cu:3:1: error: e{n}\n" for n in range(99))
    assert [error.text for error in parse(output, FILES)] == ["e0", "e1", "e2", "e3"]


def test_a_linker_error_is_reported():
    output = "/usr/bin/ld: cannot find -lnone: No such file\ncollect2: error: ld returned 1 exit status\n"
    assert render(parse(output, FILES), FILES, PYTHON) == "ld: cannot find -lnone: No such file"
