"""The sizes of the attention kernels' programs. Tuned on an H100, and shrunk to fit other GPUs."""

from functools import cache
from typing import NamedTuple

import triton

from corellm.kernels.gpu import Gpu

_CROWD = 2100  # tiles times KV heads


class Shape(NamedTuple):
    """A program has `rows` queries, and takes `keys` keys in each step of its loop."""

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None

    def for_rows(self, needed: int) -> "Shape":
        """A smaller program, for tiles that would leave most of this one's rows empty."""
        rows = max(16, triton.next_power_of_2(needed))
        return self if rows >= self.rows else Shape(rows, self.keys, 4, self.stages)


class Shapes(NamedTuple):
    """The programs for each kind of tile."""

    narrow: Shape
    crowded: Shape
    """For narrow tiles, where there are enough to fill the GPU several times."""
    wide: Shape
    shared: Shape

    def for_narrow(self, tiles_times_heads: int) -> Shape:
        return self.crowded if tiles_times_heads >= _CROWD else self.narrow


@cache
def shapes(device: Gpu, itemsize: int, head_dim: int, group: int, invariant: bool) -> Shapes:
    """A cache of one byte for each value is widened to 16 bits as it is read."""
    rows, line = max(16, triton.next_power_of_2(group)), max(2, itemsize) * head_dim
    if device.is_roomy and itemsize < 4 and 128 < head_dim <= 256 and not invariant:
        narrow, wide = Shape(rows, 64, 4, 2), Shape(max(rows, 128), 64, 8, 2)
        return Shapes(narrow, narrow, wide, wide)
    if itemsize == 4 or head_dim > 128 or invariant or not device.is_roomy:
        # A step's keys and values, the queries and the scores must fit in 99 KiB.
        block = 16 if line > 512 else 32 if itemsize == 4 or line > 256 else 64
        wide = Shape(max(rows, block), block, 4, 2)
        narrow = wide if invariant else Shape(rows, block, 4, 2)
        return Shapes(narrow, narrow, wide, wide)
    wide = Shape(max(rows, 128), 64, 8, 3, registers=128)  # so that two fit a multiprocessor
    shared = Shape(wide.rows, 64, 8, 5)
    return Shapes(Shape(rows, 128, 4, 2), Shape(rows, 64, 4, 3, registers=128), wide, shared)
