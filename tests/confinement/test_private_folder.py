import os

import pytest

from kernelbench_env.confinement import private_folder, read_file, write_file


def test_removes_closed_folders_and_pipes():
    with private_folder() as folder:
        (folder / "a/b").mkdir(parents=True)
        os.mkfifo(folder / "a/b/pipe")
        for path in (folder / "a/b", folder / "a", folder):
            path.chmod(0)
    assert not folder.exists()


def test_removes_a_tree_deeper_than_any_path(monkeypatch):
    with private_folder() as folder, monkeypatch.context() as patch:
        patch.chdir(folder)
        for _ in range(1500):
            os.mkdir("deep")
            os.chdir("deep")
    assert not folder.exists()


def test_removal_does_not_follow_links(tmp_path):
    (tmp_path / "kept").write_text("kept")
    with private_folder() as folder:
        (folder / "link").symlink_to(tmp_path)
    assert not folder.exists()
    assert (tmp_path / "kept").exists()


def test_write_replaces_a_planted_link(tmp_path):
    (tmp_path / "kept").write_text("kept")
    with private_folder() as folder:
        (folder / "library.so").symlink_to(tmp_path / "kept")
        write_file(folder, "library.so", b"built")
        assert read_file(folder, "library.so", 5) == b"built"
    assert (tmp_path / "kept").read_text() == "kept"


@pytest.mark.parametrize("name", ["link", "linked_folder/secret", "pipe", "large", ".", "../secret"])
def test_read_refuses_all_but_a_small_plain_file(tmp_path, name):
    (tmp_path / "secret").write_text("secret")
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "linked_folder").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    (folder / "large").write_bytes(bytes(101))
    with pytest.raises(OSError):
        read_file(folder, name, 100)
