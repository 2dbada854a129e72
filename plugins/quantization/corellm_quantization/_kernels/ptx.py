"""Assembly that turns codes into 16-bit floats, two with each instruction.

Triton would convert them one by one, and then decoding would take longer than reading them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from corellm_quantization._layout import Code


class Decoder(NamedTuple):
    """A code stands for what its program gives, less `offset`, times `factor`."""

    programs: tuple[str, ...] = ()
    """One for each nibble of a 16-bit word, or one for bytes. Without any, Triton converts."""
    offset: float = 0.0
    factor: float = 1.0


def decoder(code: Code, table: Tensor | None, dtype: torch.dtype) -> Decoder:
    is_brain = dtype == torch.bfloat16
    if table is not None:
        return Decoder(tuple(_look_up(table.to("cpu", dtype), nibble) for nibble in range(4)))
    if code == Code.INT4:  # Nibbles go into the last bits of a float, where those count in ones.
        offset, bits = (128.0, 0x43004300) if is_brain else (1024.0, 0x64006400)
        mask = f"lop3.b32 $0, a, 0xF000F, {bits}, 0xEA"
        return Decoder(tuple(_block(f"shr.u32 a, $1, {4 * n}", mask) for n in range(4)), offset)
    if code == Code.FP8:  # The factor makes up for the wider exponent's bias.
        shift, bits, factor = (4, 0x87F087F0, 2.0**120) if is_brain else (7, 0xBF80BF80, 256.0)
        return Decoder((_move_bits(shift, bits),), factor=factor)
    return Decoder()


def _look_up(table: Tensor, nibble: int) -> str:
    """From two 16-bit words, the values that one nibble of each picks from the table.

    `prmt` picks four of eight bytes. So the values' low and high bytes are looked up apart, in
    both halves of the table, and each nibble's top bit then chooses between the halves.
    """
    lines = [f"prmt.b32 a, $1, 0, {0x20 if nibble < 2 else 0x31}", "and.b32 index, a, 0x7777"]
    lines += ["shr.u32 a, a, 1", "lop3.b32 side, a, 0x4444, 0x3210, 0xEA"]
    by_byte = table.view(torch.uint8).view(16, 2).T.contiguous().view(torch.uint32).tolist()
    for name, words in zip(("low", "high"), by_byte, strict=True):
        lines += [f"prmt.b32 a, {words[0]}, {words[1]}, index"]
        lines += [f"prmt.b32 b, {words[2]}, {words[3]}, index", f"prmt.b32 {name}, a, b, side"]
    return _block(*lines, f"prmt.b32 $0, low, high, {0x7351 if nibble % 2 else 0x6240}")


def _move_bits(shift: int, bits: int) -> str:
    """Four float8_e4m3fn, with their bits moved to the wider type's sign, exponent and fraction."""
    lines = []
    for result, with_signs in enumerate((0x9180, 0xB3A2)):  # two bytes, each extended by its sign
        lines += [f"prmt.b32 a, $2, 0, {with_signs}", f"shl.b32 a, a, {shift}"]
        lines += [f"and.b32 ${result}, a, {bits}"]
    return _block(*lines)


def _block(*lines: str) -> str:
    return f"{{ .reg .b32 a, b, index, side, low, high; {'; '.join(lines)}; }}"
