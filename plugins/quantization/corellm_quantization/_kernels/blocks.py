"""How a packed product is cut into programs. Tuned on an H100, and shrunk to fit other GPUs."""

from typing import NamedTuple

from corellm.kit.gpu import Gpu


class Blocks(NamedTuple):
    """The work of one program: `rows` by `columns` of the result, `depth` inputs at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    """How many programs share those inputs. With 0, the warps of one program share them."""
    ahead: int = 2**22
    registers: int | None = None


class Problem(NamedTuple):
    rows: int
    columns: int
    inputs: int
    bits: int
    in_bytes: bool


def choose(problem: Problem, device: Gpu, tile: int | None, itemsize: int) -> Blocks:
    rows, columns, inputs, bits, in_bytes = problem
    if itemsize == 4:
        return Blocks(16, 16, 64, 2, 2, 0) if tile == 1 else Blocks(tile or 32, 32, 64, 4, 2)
    if tile == 1 or (tile is None and rows <= 16):
        return Blocks(8 if tile or rows <= 8 else 16, 32 if columns > 8192 else 16, 128, 4, 3, 0)
    tile = tile or min(128, 1 << (rows - 1).bit_length())
    return Blocks(tile, 64, 128, 4, 3) if tile < 128 else Blocks(128, 128, 128 if in_bytes else 64, 8, 3)
