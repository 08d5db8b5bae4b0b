"""Whatever has happened to the cache directory, a converted function gives the right answer."""

import hashlib
import os
import resource
import shutil

import numpy as np
import pytest

import tostatic as ts
from stress.processes import finish, in_own_process, start
from tostatic_runtime.backends.cpu.jit import linking, object_cache

X = np.arange(5.0)


def compute(scales=(2, 3, 4)):
    for scale in scales:
        np.testing.assert_array_equal(ts.to_static(lambda x, scale=scale: x * scale)(X), X * scale)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A new cache that holds the three programs of `compute`."""
    compute([1])  # The shared routines are loaded from the usual cache.
    monkeypatch.setenv("TOSTATIC_CACHE_DIR", str(tmp_path / "cache"))
    compute()
    return object_cache.cache_directory()


@pytest.fixture
def compilations(directory, monkeypatch):
    texts, original = [], linking._compile
    monkeypatch.setattr(linking, "_compile", lambda text, *rest: texts.append(text) or original(text, *rest))
    return texts


def flip_a_bit(path, other):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)


MENDED = {
    "emptied": lambda path, other: path.write_bytes(b""),
    "truncated": lambda path, other: os.truncate(path, path.stat().st_size // 2),
    "extended to a terabyte": lambda path, other: os.truncate(path, 2**40),
    "a bit flipped": flip_a_bit,
    "another's contents": lambda path, other: shutil.copy(other, path),
    "a link": lambda path, other: (path.unlink(), path.symlink_to(other)),
    "a link to itself": lambda path, other: (path.unlink(), path.symlink_to(path)),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path, 0o600)),
    "writable by others": lambda path, other: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", MENDED)
def test_a_damaged_file_costs_one_compilation(damage, directory, compilations):
    MENDED[damage](*sorted(directory.iterdir())[:2])
    compute()
    compute()
    assert len(compilations) == 1


def test_a_directory_in_the_place_of_a_file_hinders_nothing(directory, monkeypatch):
    path = next(directory.iterdir())
    path.unlink()
    path.mkdir()
    descriptors = len(os.listdir("/dev/fd"))
    compute()
    assert len(os.listdir("/dev/fd")) == descriptors
    monkeypatch.setattr(object_cache, "MAX_FILES", 0)
    object_cache.write("0" * 64, b"code")
    assert list(directory.iterdir()) == [path]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda directory: directory.chmod(0o500),
        lambda directory: directory.chmod(0),
        lambda directory: shutil.rmtree(directory.parent),
        lambda directory: (shutil.rmtree(directory), directory.touch()),
    ],
)
def test_an_unusable_directory_is_no_error(spoil, directory):
    spoil(directory)
    compute([2, 5])
    directory.chmod(0o700)


def test_the_cache_is_private(directory):
    assert all(path.stat().st_mode & 0o077 == 0 for path in [directory.parent, directory, *directory.iterdir()])


@pytest.mark.parametrize("whose", ["everyone's", "another user's"])
def test_a_directory_that_is_not_private_is_neither_read_nor_written(whose, directory, compilations, monkeypatch):
    if whose == "everyone's":
        directory.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        directory = directory.rename(directory.with_name(f"objects-{os.geteuid()}"))
    compute([2, 5])
    assert (len(compilations), len(list(directory.iterdir()))) == (2, 3)


def test_large_programs_never_overfill_the_cache(directory, monkeypatch):
    monkeypatch.setattr(object_cache, "MAX_BYTES", 2**21)
    for k in range(10):
        object_cache.write(hashlib.sha256(bytes([k])).hexdigest(), bytes(2**19))
        assert sum(path.stat().st_size for path in directory.iterdir()) <= 2**21


def compute_on_a_full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    compute([11, 12])


def test_a_write_that_finds_no_room_leaves_nothing(directory):
    in_own_process(compute_on_a_full_disk)
    assert len(list(directory.iterdir())) == 3


def compute_while_evicting(root):
    compute([1])
    os.environ["TOSTATIC_CACHE_DIR"] = root
    object_cache.MAX_FILES, object_cache._SWEEP_ONE_IN = 3, 1
    for _ in range(3):
        compute(range(2, 7))


def test_processes_write_and_evict_at_once(tmp_path):
    compute([1])
    for process in [start(compute_while_evicting, str(tmp_path)) for _ in range(3)]:
        finish(process)
    assert 1 <= len(list(tmp_path.glob("*/*"))) <= 3
