"""Results in the order that they finish, and an index that finds each by its row.

A result's slot in the index is written before the result, and counts only while the checksum in it
holds. So a write that was cut short, in either file, only makes that row run again.
"""

import os
import struct
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from corellm.batch._job.rows import Status

_SLOT = struct.Struct("<4Q")


class Slot(NamedTuple):
    offset: int = 0
    size: int = 0
    checksum: int = 0
    status: int = Status.SUCCEEDED


class Changed(Exception):
    """The file holds something that no job wrote there."""


class Journal:
    """Rows count from 1. Number 0 is the header, in a format that has one."""

    def __init__(self, path: Path, index: Path) -> None:
        self._path, self._index_path = path, index
        self._copy, self._index_copy = index.with_name("sorted"), index.with_name("sorted.index")
        if self._index_copy.exists() and not self._copy.exists():  # `sort` was all but done
            self._index_copy.replace(index)
        self._drop_copies()
        self.counts = Counter[int]()
        """Of the saved rows, by their status."""
        self._end = 0
        self._failure: OSError | None = None
        self._open()

    @property
    def done(self) -> int:
        return self.counts.total()

    @property
    def failed(self) -> int:
        return self.done - self.counts[Status.SUCCEEDED]

    def _open(self) -> None:
        self._data = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        self._index = os.open(self._index_path, os.O_RDWR | os.O_CREAT, 0o666)

    def close(self) -> None:
        os.close(self._data)
        os.close(self._index)

    def _slots(self) -> Iterator[tuple[int, Slot]]:
        with self._index_path.open("rb") as file:
            for number, data in enumerate(iter(lambda: file.read(_SLOT.size), b"")):
                if (slot := _unpack(data)).size:
                    yield number, slot

    def _read(self, slot: Slot) -> bytes:
        return os.pread(self._data, slot.size, slot.offset)

    def recover(self, total: int) -> None:
        """Count what an earlier run saved of `total` rows, and cut off what is half written."""
        size, end, rows, broken = os.fstat(self._data).st_size, 0, 0, None
        for number, slot in self._slots():
            if slot.offset + slot.size <= size and zlib.crc32(self._read(slot)) == slot.checksum:
                end, rows = max(end, slot.offset + slot.size), rows + (number > 0)
            elif broken is None or slot.offset < broken.offset:
                broken = slot
        self._end = min(end, broken.offset) if broken else end
        if not self._is_torn(size, broken, finished=rows == total):
            raise Changed
        for number, slot in self._slots():
            if slot.offset >= self._end:
                _write(self._index, bytes(_SLOT.size), number * _SLOT.size)
            elif number:
                self.counts[slot.status] += 1
        os.ftruncate(self._index, os.fstat(self._index).st_size // _SLOT.size * _SLOT.size)
        if size > self._end:
            os.ftruncate(self._data, self._end)

    def _is_torn(self, size: int, broken: Slot | None, finished: bool) -> bool:
        """Whether a crash explains what follows the last good result."""
        starts = range(self._end, size, 2**20)
        if not any(b"\n" in os.pread(self._data, 2**20, start) for start in starts):
            return True
        if broken is None:  # a power cut may lose the index's last pages
            return self._end > 0 and not finished
        if broken.offset + broken.size > size:
            return self._end > 0
        return b"\0" in self._read(broken)  # or leave zeros in place of the results' pages

    def has(self, number: int) -> bool:
        data = os.pread(self._index, _SLOT.size, number * _SLOT.size)
        return _unpack(data).size > 0

    def add(self, number: int, data: bytes, status: Status = Status.SUCCEEDED) -> None:
        if self._failure:  # a shorter result might still fit, on top of the broken one
            raise self._failure
        slot = _SLOT.pack(self._end, len(data), zlib.crc32(data), status)
        try:
            _write(self._index, slot, number * _SLOT.size)
            _write(self._data, data, self._end)
        except OSError as error:
            self._failure = error
            raise
        self._end += len(data)
        self.counts[status] += number > 0

    def sync(self) -> None:
        os.fsync(self._index)
        os.fsync(self._data)

    def __iter__(self) -> Iterator[bytes]:
        """The results, in the input's order."""
        return (self._read(slot) for _, slot in self._slots())

    def sort(self, without: Collection[Status] = ()) -> None:
        """Put the file in the input's order, by way of a copy."""
        if not self._is_sorted() or any(self.counts[status] for status in without):
            try:
                end = self._write_copies(without)
            except BaseException:
                self._drop_copies()
                raise
            self._copy.replace(self._path)
            sync(self._path.parent)
            self._index_copy.replace(self._index_path)
            self.close()
            self._open()
            self._end = end
            for status in without:
                del self.counts[status]
        self.sync()

    def _is_sorted(self) -> bool:
        end = 0
        for _, slot in self._slots():
            if slot.offset != end:
                return False
            end += slot.size
        return True

    def _write_copies(self, without: Collection[Status]) -> int:
        end = 0
        with self._copy.open("wb") as copy, self._index_copy.open("wb") as index:
            os.fchmod(copy.fileno(), os.fstat(self._data).st_mode & 0o777)
            for number, slot in self._slots():
                if slot.status not in without:
                    index.seek(number * _SLOT.size)
                    index.write(_SLOT.pack(end, *slot[1:]))
                    end += copy.write(self._read(slot))
        sync(self._copy)
        sync(self._index_copy)
        return end

    def _drop_copies(self) -> None:
        self._index_copy.unlink(missing_ok=True)  # first, since alone it would be taken as final
        self._copy.unlink(missing_ok=True)


def _unpack(data: bytes) -> Slot:
    return Slot(*_SLOT.unpack(data)) if len(data) == _SLOT.size else Slot()


def _write(file: int, data: bytes, offset: int) -> None:
    while data:  # a disk that fills up takes a part, and raises only at the next write
        written = os.pwrite(file, data, offset)
        data, offset = data[written:], offset + written


def sync(path: Path) -> None:
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    finally:
        os.close(file)
