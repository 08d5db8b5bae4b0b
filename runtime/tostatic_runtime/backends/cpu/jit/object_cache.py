"""Object code on disk. Any fault in the cache is a miss, and costs only a compilation."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

import platformdirs

from .... import system

MAX_BYTES = 128 * 2**20
MAX_FILES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(o|\w+\.partial)")
_SWEEP_ONE_IN, _ALWAYS_SWEPT_BYTES = 16, 2**18


def read(key: str) -> bytes | None:
    """The code stored under `key`, a SHA-256 in hex, if it is whole and only this user could have written it."""
    try:
        path = cache_directory() / f"{key}.o"
        with open(path, "rb", opener=system.open_plainly) as file:
            status = os.fstat(file.fileno())
            if not system.is_private(status) or status.st_size > MAX_BYTES:
                return None
            stored = file.read(status.st_size)
    except OSError:
        return None
    code = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    return code


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        directory = cache_directory()
        descriptor, partial = tempfile.mkstemp(".partial", f"{key}.", directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(partial, directory / f"{key}.o")
        finally:
            Path(partial).unlink(missing_ok=True)
        # Listing a full cache takes longer than a small compilation, so only some of those do it.
        if len(code) > _ALWAYS_SWEPT_BYTES or int(key, 16) % _SWEEP_ONE_IN == 0:
            _evict(directory)


def cache_directory() -> Path:
    root = os.environ.get("TOSTATIC_CACHE_DIR") or platformdirs.user_cache_dir("tostatic")
    directory = Path(root, f"objects-{system.user_id()}")
    for each in (directory.parent, directory):
        each.mkdir(0o700, parents=True, exist_ok=True)
    if not system.is_private(directory.stat()):
        raise PermissionError(f"other users can write to {directory}")
    return directory


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def cached_files(directory: Path) -> list[tuple[float, int, Path]]:
    """The time of last use, the size and the path of each."""
    files = []
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _OUR_FILES.fullmatch(path.name):
                status = path.lstat()
                files.append((status.st_mtime, status.st_size, path))
    return files


def _evict(directory: Path) -> None:
    """Delete the least recently used files beyond the bounds."""
    total = 0
    for rank, (_, size, path) in enumerate(sorted(cached_files(directory), reverse=True)):
        total += size
        if total > MAX_BYTES or rank >= MAX_FILES:
            with contextlib.suppress(OSError):
                path.unlink()
