"""Keeps machine code on disk.

A file holds many functions, because opening one takes as long as loading a kernel. Each record is
appended whole and carries a checksum, so processes need no lock, and damage costs only a compile.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from . import platform

#: Begins each record: a name, a blank, four bytes of checksum, and the code.
_MARK = b"\nstrided-einsum "


def cache_folder() -> Path:
    """`$STRIDED_EINSUM_CACHE`, or `strided-einsum` in the user's cache folder."""
    return Path(os.environ.get("STRIDED_EINSUM_CACHE") or platform.user_caches() / "strided-einsum")


class Store:
    """The code in the cache's `file`, by name."""

    def __init__(self, file: str) -> None:
        self._file, self._path = file, cache_folder() / file
        self._records: dict[bytes, bytes] = {}
        #: Where the last record that was read begins. It may have been unfinished.
        self._last = 0

    def read(self, name: str) -> bytes | None:
        if (key := name.encode()) not in self._records:  # another process may have added it
            with suppress(OSError), self._path.open("rb", buffering=0) as stream:
                stream.seek(self._last)
                data = stream.read()
                self._records.update([x.partition(b" ")[::2] for x in data.split(_MARK)])
                self._last += max(data.rfind(_MARK), 0)
        record = self._records.get(key, b"")
        return record[4:] if record[:4] == self._checksum(name, record[4:]) else None

    def add(self, name: str, code: bytes) -> None:
        record = b"".join([_MARK, name.encode(), b" ", self._checksum(name, code), code])
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as stream:
                stream.write(record)

    def _checksum(self, name: str, code: bytes) -> bytes:
        return crc32(code, crc32(f"{self._file} {name}".encode())).to_bytes(4)
