"""Gives a layer's matrices their memory, and says how each stored tensor gets there."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from corellm.errors import ModelLoadError
from corellm.layers import LayerContext, Projection, StoredTensor
from corellm_quantization._columns import Columns
from corellm_quantization._layout import SPAN, Code, Packed, spread_nibbles
from corellm_quantization._readers.stored import Matrix, Source


@dataclass(frozen=True)
class Part:
    """This rank's share of one matrix."""

    projection: Projection
    matrix: Matrix
    columns: Columns

    @property
    def height(self) -> int:
        return self.projection.rows.stop - self.projection.rows.start


@dataclass(frozen=True)
class _Checked(StoredTensor):
    """A tensor whose values could make the results wrong in silence, and so are checked first."""

    dtypes: Collection[torch.dtype] = ()
    is_sound: Callable[[Tensor], bool] = bool

    def check(self, tensor: Tensor) -> None:
        if tensor.dtype not in self.dtypes:
            wanted = " or ".join(map(str, self.dtypes))
            raise ModelLoadError(f"{self.name} is {tensor.dtype}, and the model takes {wanted}.")
        super().check(tensor)
        if not self.is_sound(tensor):
            raise ModelLoadError(f"{self.name} holds or gives a NaN or an infinity.")


@dataclass(frozen=True)
class Pinned(StoredTensor):
    """A tensor that was used as the model was built. `target` is its value then."""

    def check(self, tensor: Tensor) -> None:
        if not tensor.detach().to(self.target).equal(self.target):
            raise ModelLoadError(
                f"{self.name} settles how the model is laid out, so it cannot change while the "
                "engine runs. Start a new engine."
            )


def pinned(name: str, tensor: Tensor) -> StoredTensor:
    return Pinned(name, tuple(tensor.shape), tensor)


def unused(name: str, tensor: Tensor) -> StoredTensor:
    return StoredTensor(name, tuple(tensor.shape), tensor)


def allocate(context: LayerContext, parts: Sequence[Part]) -> Packed:
    """The parts have one layout, and are stacked by rows."""
    matrix, columns, rows = parts[0].matrix, parts[0].columns, sum(part.height for part in parts)
    groups, has_byte_scales = len(columns.stored_groups), matrix.scale_table is not None

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return context.parameter(*shape, dtype=dtype).data

    on_gpu = context.device.type == "cuda"
    is_spread = on_gpu and matrix.code.per_byte == 2
    width = (
        -(-columns.count // SPAN) * SPAN // 4
        if is_spread
        else columns.count // matrix.code.per_byte
    )
    # The GPU kernel can load numbers ahead of their use only if each has at least four bytes.
    zeros_type = torch.float32 if on_gpu else torch.int8
    packed = Packed(
        matrix.code,
        columns.group,
        empty(torch.int16 if is_spread else torch.uint8, rows, width),
        empty(torch.uint8 if has_byte_scales else torch.float32, rows, groups),
        empty(zeros_type, rows, groups) if "zeros" in matrix.sources else None,
        None if matrix.table is None else matrix.table.to(context.device),
        None if matrix.scale_table is None else matrix.scale_table.to(context.device),
        empty(torch.float32, rows).fill_(1) if has_byte_scales else None,
    )
    if on_gpu and matrix.code == Code.INT4 and packed.zeros is None:
        # Measured on an H100, one row's product is faster with zeros to read than without.
        packed = replace(packed, zeros=empty(zeros_type, rows, groups).fill_(8))
    if not matrix.sources:
        _randomize(packed)
    return packed


def _randomize(packed: Packed) -> None:
    """Weights of about the size that a plain model gets under `load_format="dummy"`."""
    generator = torch.Generator(packed.codes.device).manual_seed(0)
    packed.codes.view(torch.uint8).random_(256, generator=generator)
    if packed.code == Code.FP8:
        packed.codes.bitwise_and_(0b1011_1111)  # below 2, and so never NaN
    if packed.factors is None:
        packed.scales.fill_(0.02 / {Code.INT4: 8, Code.INT8: 128}.get(packed.code, 1))
    else:
        packed.scales.fill_(1)  # the smallest FP8 value, which is 2**-9


def stored_tensors(packed: Packed, parts: Sequence[Part]) -> Iterator[StoredTensor]:
    first = 0
    for part in parts:
        own, matrix = packed.take(slice(first, first := first + part.height)), part.matrix
        for field, source in matrix.sources.items():
            target = getattr(own, field)
            repack = partial(_repack, part, field, source, target)
            is_sound = partial(_is_sound, matrix, field, source)
            yield _Checked(source.name, source.shape, target, (), repack, source.dtypes, is_sound)
        yield from (pinned(name, tensor) for name, tensor in matrix.pinned.items())
        yield from (unused(name, tensor) for name, tensor in matrix.unused.items())


def _repack(part: Part, field: str, source: Source, target: Tensor, stored: Tensor) -> Tensor:
    own = source.read(stored.to(target.device))[part.projection.rows]
    if field == "codes":
        codes = part.columns.of_codes(own, part.matrix.code)
        return spread_nibbles(codes) if target.dtype == torch.int16 else codes
    return own if field == "factors" else part.columns.of_groups(own)


def _is_sound(matrix: Matrix, field: str, source: Source, stored: Tensor) -> bool:
    if stored.dtype == torch.float8_e4m3fn:  # The two NaNs are the greatest signed and unsigned.
        return bool(stored.view(torch.int8).max() < 127 and stored.view(torch.uint8).max() < 255)
    if field == "scales" and matrix.scale_table is not None:
        return bool(stored.view(torch.uint8).max() < 255)
    if field == "codes" and source.name == matrix.sources["scales"].name:  # a plain matrix
        return all(bool(end.isfinite()) for end in stored.aminmax())
    return field in ("codes", "zeros") or bool(source.read(stored).isfinite().all())
