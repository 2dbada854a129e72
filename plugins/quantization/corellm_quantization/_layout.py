"""The one layout that every format is repacked into, and what its numbers mean."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_GROUP = 16
SPAN = 64  # the inputs whose nibbles `spread_nibbles` mixes


class Code(IntEnum):
    """What a stored code stands for, before its scale."""

    INT4 = 0
    """An unsigned nibble, less its group's zero, which is 8 if there are no zeros."""
    TABLE4 = 1
    """A nibble that picks one of 16 values, as in NF4 and FP4."""
    INT8 = 2
    """A signed byte, less its group's zero, which is 0 if there are no zeros."""
    FP8 = 3
    """A float8_e4m3fn. It is never NaN, since loading refuses that."""

    @property
    def per_byte(self) -> int:
        return 2 if self in (Code.INT4, Code.TABLE4) else 1


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix of [outputs, inputs]. Each `group` of neighbouring inputs in a row has one scale.

    `group` is a multiple of SMALLEST_GROUP, and divides the inputs. All tensors are contiguous.
    """

    code: Code
    group: int
    codes: Tensor
    """uint8 [outputs, inputs / code.per_byte]. Of a byte's two inputs, the first is the low one.

    For a GPU, nibbles are int16 words from `spread_nibbles`.
    """
    scales: Tensor
    """[outputs, groups]: float32, or uint8 that picks a value of `scale_table`."""
    zeros: Tensor | None = None
    """int8 [outputs, groups], for integer codes. For a GPU they are float32."""
    table: Tensor | None = None
    """float32 [16], for Code.TABLE4."""
    scale_table: Tensor | None = None
    """float32 [256], for scales of one byte. Only Code.TABLE4 has those."""
    factors: Tensor | None = None
    """float32 [outputs], which multiply the rows. They come with `scale_table`, and only then."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.scales.shape[1] * self.group

    def take(self, rows: slice) -> "Packed":
        """Some of the outputs, in the same memory."""
        by_row = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "factors")}
        return replace(self, **{name: t[rows] for name, t in by_row.items() if t is not None})

    def dequantize(self) -> Tensor:
        """The float32 matrix, in plain torch. The kernels are tested against this."""
        if self.code == Code.FP8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.code == Code.INT8:
            values = self.codes.view(torch.int8).float()
        elif self.table is None:
            values = self._nibbles().float() - 8 * (self.zeros is None)
        else:
            values = self.table[self._nibbles().int()]
        values = values.unflatten(1, (-1, self.group))
        if self.zeros is not None:
            values -= self.zeros[:, :, None]
        scales = self.scales
        if self.scale_table is not None and self.factors is not None:
            scales = self.scale_table[scales.int()] * self.factors[:, None]
        return values.mul_(scales[:, :, None]).flatten(1)

    def _nibbles(self) -> Tensor:
        nibbles = split_nibbles(self.codes.view(torch.uint8))
        if self.codes.dtype == torch.uint8:
            return nibbles
        return nibbles.unflatten(1, (-1, SPAN // 4, 4)).mT.flatten(1)[:, : self.shape[1]]


def split_nibbles(pairs: Tensor) -> Tensor:
    """uint8 [..., n] to uint8 [..., 2 * n], with each byte's low nibble first."""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def spread_nibbles(pairs: Tensor) -> Tensor:
    """uint8 [rows, n] to int16 words, where nibble j of a span's word i is its input 16 * j + i.

    One mask then takes two neighbouring inputs from two neighbouring words, which is the pair that
    a GPU's matrix instruction wants in one register. Rows are padded to whole spans.
    """
    nibbles = split_nibbles(F.pad(pairs, (0, -pairs.shape[1] % (SPAN // 2))))
    return join_nibbles(nibbles.unflatten(1, (-1, 4, SPAN // 4)).mT.flatten(1)).view(torch.int16)
