"""Attention over the paged KV cache."""

from typing import Any

import torch
from torch import Tensor, nn

from corellm.errors import ModelLoadError
from corellm.kernels.batch import Batch
from corellm.kernels.reference import HeadNorms, by_block
from corellm.layers.context import LayerContext
from corellm.layers.linear import Norm, QKVLinear, RowLinear
from corellm.layers.norm import RMSNorm
from corellm.layers.rotary import Rotary


class Attention(nn.Module):
    """Attention, from a QKVLinear's output to a RowLinear's input.

    Head counts are the whole model's. With `window`, a token sees that many keys, its own included.
    An Encoder's attention is not `causal`: a token sees its whole text, and nothing is cached.
    """

    def __init__(
        self,
        context: LayerContext,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        rotary: Rotary | None = None,
        scale: float | None = None,
        window: int | None = None,
        causal: bool = True,
    ) -> None:
        super().__init__()
        if window and not causal:
            raise ModelLoadError("Attention that is not causal cannot have a window.")
        if head_dim % 2:
            raise ModelLoadError(f"The head size must be even, got {head_dim}.")
        self.heads = heads // context.group.size
        self.kv_heads = max(1, kv_heads // context.group.size)
        self.head_dim, self.causal = head_dim, causal
        self._rotary = None if rotary is None else rotary.table
        self._scale = head_dim**-0.5 if scale is None else scale
        self._window = window
        self._kernels, self._backend = context._kernels, context._attention_backend
        self._cache = torch.empty(0)  # the engine sets it, once it knows the pool's size

    def forward(
        self, qkv: Tensor, batch: Batch, head_norms: tuple[RMSNorm, RMSNorm] | None = None
    ) -> Tensor:
        """`head_norms` apply to each query head and each key head. `qkv` may be overwritten."""
        norms = None
        if head_norms is not None:
            norms = HeadNorms(head_norms[0].weight, head_norms[1].weight, head_norms[0].eps)
        qkv = qkv.view(qkv.shape[0], -1, self.head_dim)
        if not self.causal:
            qkv = self._kernels.rotate(qkv, self.kv_heads, batch, self._rotary, norms)
            return self._kernels.attend_packed(qkv, self.kv_heads, batch, self._scale).flatten(1)
        query = self._kernels.rotate_and_cache(qkv, self._cache, batch, self._rotary, norms)
        if self._backend is None:
            out = self._kernels.attend(query, self._cache, batch, self._scale, self._window)
        else:
            keys, values = by_block(self._cache, batch.block_size).permute(0, 2, 3, 1, 4)
            out = self._backend.attend(query, keys, values, batch, self._scale, self._window or 0)
        return out.flatten(1)


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class SelfAttention(nn.Module):
    """The usual attention block: `q_proj`, `k_proj`, `v_proj` and `o_proj`.

    `head_norms` adds `q_norm` and `k_norm`.
    """

    def __init__(
        self,
        context: LayerContext,
        config: Any,
        rotary: Rotary | None,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norms: bool = False,
        scale: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        hidden, heads, dim = config.hidden_size, config.num_attention_heads, head_dim_of(config)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        self.qkv_proj = QKVLinear(context, hidden, heads, kv_heads, dim, bias=qkv_bias)
        self.attention = Attention(
            context, heads, kv_heads, dim, rotary=rotary, scale=scale, window=window
        )
        self.o_proj = RowLinear(context, heads * dim, hidden, bias=output_bias)
        self._head_norms = None
        if head_norms:
            self.q_norm = RMSNorm(context, dim, config.rms_norm_eps)
            self.k_norm = RMSNorm(context, dim, config.rms_norm_eps)
            self._head_norms = self.q_norm, self.k_norm

    def forward(
        self, x: Tensor, batch: Batch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + attention(norm(x))`. `residual` may be overwritten."""
        mixed = self.attention(self.qkv_proj(x, norm), batch, self._head_norms)
        return self.o_proj(mixed, residual)
