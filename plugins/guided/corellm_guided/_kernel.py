"""The Triton kernel that applies masks. It compiles once, whatever the shapes."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit(
    do_not_specialize=["row_stride", "words", "known", "width"],
    do_not_specialize_on_alignment=["logits", "masks", "targets"],
)
def _mask_logits(
    logits: tl.tensor,
    masks: tl.tensor,
    targets: tl.tensor,
    row_stride: int,
    words: int,
    known: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(masks + row * words + (tokens >> 5), mask=tokens < known, other=0)
    banned = ((word >> (tokens & 31)) & 1) == 0
    # Logits are only written, never read, which halves the memory traffic.
    place = logits + tl.load(targets + row) * row_stride + tokens
    tl.store(place, float("-inf"), mask=banned & (tokens < width))


def mask_logits(logits: Tensor, masks: Tensor, targets: Tensor, known: int) -> None:
    width = logits.shape[1]
    grid = (len(targets), triton.cdiv(width, _BLOCK))
    _mask_logits[grid](
        logits, masks, targets, logits.stride(0), masks.stride(0), known, width, BLOCK=_BLOCK
    )
