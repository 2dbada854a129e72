"""The paged call of FlashAttention 4."""

import torch
from torch import Tensor

from corellm.layers import Batch
from corellm.plugins import AttentionBackend, EngineInfo

# It loads larger blocks whole, so that a NaN left by one request would reach the next.
_LARGEST_BLOCK = 32


def _refuse(need: str) -> ValueError:
    return ValueError(f"attention_backend='flash-attn' needs {need}. Or leave the option out.")


class FlashAttention(AttentionBackend):
    def __init__(self, engine: EngineInfo) -> None:
        super().__init__(engine)
        if engine.block_size > _LARGEST_BLOCK:
            raise _refuse(f"a block_size of at most {_LARGEST_BLOCK}, got {engine.block_size}")
        if engine.device.type != "cuda" or torch.cuda.get_device_capability(engine.device)[0] < 9:
            raise _refuse(f"a Hopper or later GPU, and the engine is on {engine.device}")
        if engine.dtype == torch.float32:
            raise _refuse("bfloat16 or float16, and dtype is float32")
        try:
            from flash_attn.cute import flash_attn_varlen_func
        except ImportError as error:
            raise _refuse(f"the package flash-attn-4 ({error}): pip install it") from error
        self._run = flash_attn_varlen_func

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, batch: Batch, scale: float, window: int
    ) -> Tensor:
        if query.shape[2] % 8 or query.shape[2] > 256:
            raise _refuse(f"a head size in steps of 8 up to 256, got {query.shape[2]}")
        bounds, lengths, block_table = batch.sequences
        out, _ = self._run(
            query,
            keys,
            values,
            cu_seqlens_q=bounds,
            seqused_k=lengths,
            page_table=block_table,
            softmax_scale=scale,
            causal=True,
            window_size=(window - 1, 0) if window else (None, None),
        )
        return out
