import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelbench_env.compiler.cache import BuildCache, Entry, digest_of, made_once
from kernelbench_env.compiler.workshop import BuildJob, workshop
from tests.support.faults import cut


def store(cache, key, size=100_000):
    with cache.scratch() as library:
        library.write_bytes(bytes(size))
        return cache.put(key, Entry(digest=digest_of(bytes(size))), library)


def test_the_least_recently_used_builds_go_first(tmp_path):
    cache = BuildCache(tmp_path, max_bytes=350_000)
    for age, key in enumerate("cba"):
        store(cache, key)
        for path in tmp_path.glob(f"{key}.*"):
            os.utime(path, (0, time.time() - 10_000 - age))
    assert cache.get("a")
    store(cache, "d")
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_builds_in_use_may_exceed_the_bound_only_twofold(tmp_path):
    cache = BuildCache(tmp_path, max_bytes=350_000)
    for number in range(30):
        store(cache, str(number))
    assert 350_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 700_000


def test_a_build_that_another_process_has_stored_meanwhile_is_not_replaced(tmp_path):
    ours, theirs = (BuildCache(tmp_path / "builds", max_bytes=1 << 30) for _ in range(2))
    first = store(theirs, "a", size=10)
    assert store(ours, "a", size=20) == first == ours.get("a")
    assert digest_of(ours.library("a").read_bytes()) == first.digest


def test_half_an_entry_is_no_entry(tmp_path):
    cache = BuildCache(tmp_path, max_bytes=1 << 30)
    store(cache, "a")
    store(cache, "b")
    cache.library("a").unlink()
    (tmp_path / "b.json").unlink()
    (tmp_path / "b.json").write_text("{")
    assert cache.get("a") is None and cache.get("b") is None


@pytest.mark.parametrize("size", [0, 3])
def test_a_file_that_was_cut_short_is_made_again(tmp_path, size):
    cache = BuildCache(tmp_path, max_bytes=1 << 30)
    store(cache, "a")
    shared = made_once(BuildJob(), tmp_path / "x", lambda path: path.write_text("first"))
    for path in (cache.library("a"), shared):
        cut(path, size)
    assert cache.get("a") is None
    assert made_once(BuildJob(), shared, lambda path: path.write_text("second")).read_text() == "second"


def test_a_shared_file_is_made_once_despite_a_killed_makers_leftovers(tmp_path):
    (tmp_path / "x.lock").touch()
    (tmp_path / "x.part").write_text("half")
    calls = []

    def make(path):
        calls.append(path)
        time.sleep(0.1)
        path.write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda _: made_once(BuildJob(), tmp_path / "x", make).read_text(), range(4)))
    assert texts == ["whole"] * 4 and len(calls) == 1


@pytest.mark.parametrize("command", ["ln -s /etc/passwd out", "mkfifo out", "mkdir out", "echo too long > out"])
def test_only_a_plain_file_of_a_sane_size_leaves_a_workshop(tmp_path, command):
    with workshop(BuildJob()) as shop:
        shop.run(["sh", "-c", command])
        assert not shop.copy_out("out", tmp_path / "copy", max_bytes=4)
