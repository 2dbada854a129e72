"""Memory that can be given back while its addresses stay, since graphs and kernels hold those."""

import ctypes
import mmap
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from corellm.core.execution import waits


class HostRegion:
    def __init__(self, size: int) -> None:
        self.size = size
        self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def tensor(self) -> Tensor:
        return torch.frombuffer(self._pages, dtype=torch.uint8)

    def release(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)

    def restore(self) -> None:
        """The system gives each page back as zeros, when it is first touched."""


class _Location(ctypes.Structure):
    _fields_ = ("type", ctypes.c_int), ("id", ctypes.c_int)


class _Properties(ctypes.Structure):
    """CUDA's CUmemAllocationProp."""

    _fields_ = (
        *(("type", ctypes.c_int), ("handle_types", ctypes.c_int), ("location", _Location)),
        *(("windows", ctypes.c_void_p), ("flags", ctypes.c_uint64)),
    )


class _Access(ctypes.Structure):
    _fields_ = ("location", _Location), ("flags", ctypes.c_int)


_PINNED, _ON_DEVICE, _READ_AND_WRITE, _OUT_OF_MEMORY = 1, 1, 3, 2


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    """Integers go as 64 bits, which is what all but one enumeration of these functions has."""
    wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    if status := getattr(_driver(), name)(*wide):
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA's {name} failed with status {status}.")


def _free(device: torch.device, address: int, size: int) -> None:
    waits.synchronize(device)
    _driver().cuMemUnmap(ctypes.c_uint64(address), ctypes.c_uint64(size))  # It may be unmapped.
    _call("cuMemAddressFree", address, size)


class CudaRegion:
    """A range of addresses that CUDA's driver has reserved, and that may have memory behind it."""

    def __init__(self, size: int, device: torch.device) -> None:
        waits.synchronize(device)  # This gives the thread a context.
        self._device, place = device, _Location(_ON_DEVICE, device.index)
        self._kind, self._access = _Properties(_PINNED, 0, place), _Access(place, _READ_AND_WRITE)
        unit, address = ctypes.c_uint64(), ctypes.c_uint64()
        _call("cuMemGetAllocationGranularity", ctypes.byref(unit), ctypes.byref(self._kind), 0)
        self.size = size + -size % unit.value
        _call("cuMemAddressReserve", ctypes.byref(address), self.size, 0, 0, 0)
        self._address = address.value
        weakref.finalize(self, _free, device, self._address, self.size).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address, False),
            "version": 2,
        }
        self._map()

    def tensor(self) -> Tensor:
        """It keeps this region alive."""
        return torch.as_tensor(self, device=self._device)

    def _map(self) -> None:
        handle = ctypes.c_uint64()
        _call("cuMemCreate", ctypes.byref(handle), self.size, ctypes.byref(self._kind), 0)
        _call("cuMemMap", self._address, self.size, 0, handle.value, 0)
        _call("cuMemRelease", handle.value)  # The memory now lasts until it is unmapped.
        _call("cuMemSetAccess", self._address, self.size, ctypes.byref(self._access), 1)

    def release(self) -> None:
        waits.synchronize(self._device)
        _call("cuMemUnmap", self._address, self.size)

    def restore(self) -> None:
        self._map()
        self.tensor().zero_()
