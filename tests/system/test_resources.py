import pytest

from kernelbench_env.errors import HostError, InputError
from kernelbench_env.system import resources
from kernelbench_env.system.resources import data_folder, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_text_with_windows_line_ends_is_read(tmp_path, encoding):
    (tmp_path / "a.py").write_bytes("\ufeff# µs\r\nx = 1\r\n".encode(encoding))
    assert read_text(tmp_path / "a.py") == "# µs\nx = 1\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\ncaf\xe9", "line 2 is not UTF-8"),
        (b"ab\0c", "NUL"),
        (b"\xff\xfea", "not UTF-16"),
        (b"a" * 101, "larger than"),
    ],
)
def test_unreadable_content_names_the_file_and_the_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(resources, "MAX_FILE_BYTES", 100)
    (tmp_path / "a.py").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.py.*{cause}"):
        read_text(tmp_path / "a.py")


@pytest.mark.parametrize(("name", "cause"), [("gone.py", "no such file"), (".", "a folder"), ("a\0b", "null")])
def test_unreadable_path_names_the_cause(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / name)


@pytest.mark.parametrize("place", ["prompts", "package/prompts"])
def test_data_is_found_beside_or_inside_the_package(tmp_path, monkeypatch, place):
    monkeypatch.setattr(resources, "__file__", str(tmp_path / "package/system/resources.py"))
    (tmp_path / place).mkdir(parents=True)
    assert data_folder("prompts") == tmp_path.resolve() / place
    with pytest.raises(HostError, match="configs folder is missing"):
        data_folder("configs")
