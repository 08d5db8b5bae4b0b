import ctypes
import errno
import hashlib
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tostatic_runtime.backends.cpu.jit import linking, object_cache
from tostatic_runtime.backends.cpu.llvm.builder import LLModule
from tostatic_runtime.backends.cpu.llvm.target import generic_target, host_target
from tostatic_runtime.backends.cpu.llvm.values import F64, I64


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOSTATIC_CACHE_DIR", str(tmp_path))
    return tmp_path


def load(emit, result=I64, target=None, imports=()):
    module = LLModule(target)
    module.imports.update(imports)
    with module.function("main", result, [], export=True) as fn:
        fn.ret(emit(fn))
    return linking.load(module).function("main", ctypes.c_int64 if result is I64 else ctypes.c_double)


def returning(number, **options):
    return load(lambda fn: number, **options)


def test_the_second_load_skips_compilation(cache):
    first, second = returning(7), returning(7)
    assert (first(), first.code.from_cache, second(), second.code.from_cache) == (7, False, 7, True)
    assert all(path.stat().st_mode & 0o077 == 0 for path in cache.rglob("*"))
    assert returning(7, target=generic_target()).code.from_cache == (host_target() == generic_target())


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_nothing(cache, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    assert returning(3)() == 3
    assert not any(path.is_file() for path in cache.rglob("*"))


def test_concurrent_writers_and_readers_see_whole_files():
    key, versions = "a" * 64, [bytes([i]) * 100_000 for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        seen = set(pool.map(lambda code: object_cache.write(key, code) or object_cache.read(key), versions * 10))
    assert seen <= set(versions)


@pytest.mark.parametrize(("bound", "limit"), [("MAX_FILES", 10), ("MAX_BYTES", 1320)])
def test_the_cache_is_bounded_and_deletes_only_its_own_files(cache, monkeypatch, bound, limit):
    monkeypatch.setattr(object_cache, bound, limit)
    for i in range(50):
        object_cache.write(hashlib.sha256(bytes([i])).hexdigest(), bytes(100))
    stranger = next(cache.iterdir()) / "notes.txt"
    stranger.touch()
    os.utime(stranger, (0, 0))
    object_cache.write("0" * 64, bytes(100))
    assert len(list(cache.rglob("*.o"))) == 10
    assert stranger.exists()


def test_threads_may_load_at_once():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda i: returning(i % 5)(), range(40))) == [i % 5 for i in range(40)]


def test_cached_code_binds_its_imports_afresh():
    for number in (5, 6):
        cell = ctypes.c_int64(number)
        imports = {"tostatic.cell": ctypes.addressof(cell)}
        assert load(lambda fn: fn.symbol("tostatic.cell", I64.pointer)[0], imports=imports)() == number


def test_calls_that_llvm_adds_are_linked():
    cell = ctypes.c_double(7.5)
    imports = {"tostatic.cell": ctypes.addressof(cell)}
    remainder = load(lambda fn: fn.symbol("tostatic.cell", F64.pointer)[0] % 2.1, F64, imports=imports)
    assert remainder() == 7.5 % 2.1


def test_a_missing_symbol_is_an_exception():
    with pytest.raises(RuntimeError, match="no_such_function"):
        load(lambda fn: fn.call("no_such_function", I64))


def test_code_dies_with_its_last_user():
    function = returning(1)
    code = weakref.ref(function.code)
    assert code() is not None
    del function
    assert code() is None
