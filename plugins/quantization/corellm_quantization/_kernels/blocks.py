"""How a packed product is cut into programs. Tuned on Hopper, and shrunk to fit other GPUs."""

from typing import NamedTuple

from corellm.kit.gpu import Gpu
from corellm_quantization._layout import Code, Packed

MOST_DECODED_ROWS = 512  # Beyond this, it is faster to dequantize once and leave it to cuBLAS.
MOST_SCALED_ROWS = 768  # Beyond this, cuBLAS is faster for FP8 with a scale for each block.
FEW_ROWS = 16  # Up to here, reading the weights takes longer than decoding and arithmetic.


class Blocks(NamedTuple):
    """The work of one program: `rows` by `columns` of the result, `depth` inputs at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    """How many programs share those inputs. With 0, the warps of one program share them."""


class Chooser(NamedTuple):
    """For one product, whose result has `rows` and, before any gate, `columns`."""

    packed: Packed
    gpu: Gpu
    rows: int
    columns: int
    itemsize: int
    """That of the activations, which is 1 if they have been rounded."""

    def fastest(self) -> Blocks:
        if self.rows <= FEW_ROWS and self.itemsize == 2:
            return self._for_few_rows()
        tile = min(128, max(16, 1 << (self.rows - 1).bit_length()))
        if self.itemsize == 4 or not self.gpu.is_roomy:
            return self._split(self.for_tile(tile), 2)
        return self._for_bytes(tile) if self.itemsize == 1 else self._for_decoding(tile)

    def for_tile(self, tile: int) -> Blocks:
        """For experts, whose routes settle the rows, and for results that must never vary."""
        if self.itemsize == 4:
            return Blocks(16, 16, 64, 2, 2, 0) if tile == 1 else Blocks(tile, 32, 64, 4, 2)
        if tile == 1:
            return Blocks(8, 16, 128, 4, 3, 0)
        if tile == 128 and self.gpu.is_roomy and self._has_one_sum:
            return Blocks(128, 128, 128, 8, 3)
        return Blocks(tile, 64, 128, 4, 3)

    @property
    def _has_one_sum(self) -> bool:
        """Whether one running sum is enough. Scales that vary along the inputs need two sums."""
        has_one_scale = self.packed.code == Code.FP8 and self.packed.scales.shape[1] == 1
        return has_one_scale and self.itemsize == 1

    def _waves(self, rows: int, columns: int) -> float:
        """How many programs of that size there are for each multiprocessor."""
        return -(-self.rows // rows) * -(-self.columns // columns) / self.gpu.multiprocessors

    def _split(self, blocks: Blocks, at_once: int) -> Blocks:
        """Split the inputs until a multiprocessor has as many programs as it runs `at_once`."""
        fill = int(at_once / self._waves(blocks.rows, blocks.columns))
        return blocks._replace(splits=max(1, min(8, fill, self.packed.shape[1] // 512)))

    def _for_few_rows(self) -> Blocks:
        rows, waves = 8 if self.rows <= 8 else 16, self._waves(FEW_ROWS, 32)
        if self.packed.scale_table is not None or waves < (2 if self.rows == 1 else 0.75):
            return Blocks(rows, 16, 128, 4, 3 if waves > 1 else 4, 0)
        if waves > 3 and self.packed.code.per_byte == 1 and rows == 8:
            return Blocks(rows, 32, 128, 2, 4, 0)
        return Blocks(rows, 32, 128, 4, 3 if waves > 1 or not self.gpu.is_roomy else 4, 0)

    def _for_decoding(self, tile: int) -> Blocks:
        """Several small programs on a multiprocessor take turns at decoding and multiplying."""
        at_once = {128: 2, 64: 3}.get(tile, 4)
        return self._split(Blocks(tile, 64, 128, 4, 3 if tile >= 64 else 4), at_once)

    def _for_bytes(self, tile: int) -> Blocks:
        waves = self._waves(tile, 128)
        if tile < 128 or waves < 0.45:
            return self._split(Blocks(min(tile, 64), 64, 128, 4, 6), 2)
        if not self._has_one_sum:
            return self._split(Blocks(128, 64, 128, 4, 4), 2)
        if self.rows > 512 and waves >= 1.8:
            return Blocks(256, 128, 128, 8, 4)
        return (
            Blocks(128, 128, 128, 8, 3)
            if waves > 1
            else self._split(Blocks(128, 128, 128, 8, 6), 1)
        )
