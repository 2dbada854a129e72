"""Attention over the paged KV cache."""

from typing import Any

import torch
from torch import Tensor, nn

from corellm.errors import ModelLoadError
from corellm.kernels.batch import Batch
from corellm.kernels.reference import HeadNorms, turn
from corellm.kernels.tiles import Tiler
from corellm.layers.caches import PagedCache
from corellm.layers.context import LayerContext
from corellm.layers.linear import Norm, QKVLinear, RowLinear
from corellm.layers.norm import RMSNorm, is_plain
from corellm.layers.rotary import Rotary


class Attention(nn.Module):
    """Attention, from a QKVLinear's output to a RowLinear's input.

    Head counts are the whole model's. With `window`, a token sees that many keys, its own included.
    An Encoder's attention is not `causal`: a token sees its whole text, and nothing is cached.
    A `soft_cap` turns each score into `soft_cap * tanh(score / soft_cap)`. `sinks` is a parameter
    with one more score for each head, which takes its share of the softmax and adds no value.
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
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._extras: dict[str, Any] = {"soft_cap": float(soft_cap)} if soft_cap else {}
        if sinks is not None:
            self._extras["sinks"] = sinks.data[context.group.share(heads)]
        if (window or self._extras) and not causal:
            raise ModelLoadError("Only causal attention can have a window, a soft cap or sinks.")
        if context._backend and (
            missing := self._extras.keys() - getattr(context._backend, "features", ())
        ):
            raise ValueError(
                f"This model's attention needs {' and '.join(sorted(missing))}, which its "
                "attention_backend lacks. Leave that option out."
            )
        if head_dim % 2:
            raise ModelLoadError(f"The head size must be even, got {head_dim}.")
        self.heads = heads // context.group.size
        self.kv_heads = max(1, kv_heads // context.group.size)
        self.head_dim, self.causal = head_dim, causal
        self._rotary = rotary
        self._scale = head_dim**-0.5 if scale is None else scale
        self._window = window
        self._kernels, self._backend = context._kernels, context._backend
        self._dtype = context.dtype
        self._cache_scales = 1.0, 1.0
        self._cache = torch.empty(0)  # [2, kv_heads, blocks, block_size, head_dim], once bound

    def use_cache_type(self, dtype: torch.dtype, key_scale: float, value_scale: float) -> None:
        """Cache keys and values in a narrower type, each divided by its scale and clamped."""
        if self._backend is not None:
            raise ValueError(f"attention_backend cannot read a KV cache of {dtype}. Leave one out.")
        self._dtype, self._cache_scales = dtype, (key_scale, value_scale)

    def cache_spec(self) -> PagedCache | None:
        shape = 2, self.kv_heads, self.head_dim
        return PagedCache(shape, self._dtype, self._window or None) if self.causal else None

    def bind_cache(self, cache: Tensor) -> None:
        """Within a block, the kernels keep each head's tokens together."""
        blocks = cache.view(len(cache), 2, self.kv_heads, -1, self.head_dim)
        self._cache = blocks.permute(1, 2, 0, 3, 4)

    def _tiler(self, max_requests: int, max_decode_tokens: int) -> Tiler | None:
        group = self.heads // self.kv_heads
        return self._kernels.tiler(self._cache, group, max_requests, max_decode_tokens)

    def forward(
        self, qkv: Tensor, batch: Batch, head_norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        """`head_norms` apply to each query head and each key head. `qkv` may be overwritten."""
        own, query = batch.for_layer(self), self.remember(qkv, batch, head_norms)
        if not self.causal:
            return self._kernels.attend_packed(query, self.kv_heads, own, self._scale).flatten(1)
        return self._attend(query, own)

    def remember(
        self, qkv: Tensor, batch: Batch, head_norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        """The first half of `forward`: cache the keys and values, and return the turned queries.

        A layer that is not causal has no cache, and returns all three.
        """
        qkv = qkv.view(qkv.shape[0], -1, self.head_dim)
        norms = None if head_norms is None else self._fuse_or_apply(qkv, *head_norms)
        batch, scales = batch.for_layer(self), self._cache_scales
        angles, placed = (None, batch) if self._rotary is None else self._rotary._look_up(batch)
        if not self.causal:
            return self._kernels.rotate(qkv, self.kv_heads, placed, angles, norms)
        return self._kernels.rotate_and_cache(qkv, self._cache, placed, angles, norms, scales)

    def attend_again(self, query: Tensor, batch: Batch) -> Tensor:
        """For a later layer that shares this one's keys and values, and brings only its queries."""
        if not self._cache.numel():
            raise ValueError("pipeline_parallel_size cannot split layers that share their KV.")
        query, batch = query.view(len(query), -1, self.head_dim), batch.for_layer(self)
        if self._rotary is not None:
            table, placed = self._rotary._look_up(batch)
            query = turn(query, table[placed.positions]).to(query.dtype)
        return self._attend(query, batch)

    def _attend(self, query: Tensor, batch: Batch) -> Tensor:
        key_scale, value_scale = self._cache_scales
        attender: Any = self._kernels
        cache, scale = [self._cache], self._scale * key_scale
        if self._backend is not None:
            attender, cache = self._backend, list(self._cache.permute(0, 2, 3, 1, 4))
        out = attender.attend(query, *cache, batch, scale, self._window or 0, **self._extras)
        return (out if value_scale == 1 else out.mul_(value_scale)).flatten(1)

    def _fuse_or_apply(self, qkv: Tensor, query_norm: Norm, key_norm: Norm) -> HeadNorms | None:
        """Return the norms for the rotary kernel to apply, or apply those that it cannot."""
        if is_plain(query_norm) and is_plain(key_norm):
            settings = query_norm.eps, query_norm._offset
            if settings == (key_norm.eps, key_norm._offset):
                return HeadNorms(query_norm.weight, key_norm.weight, *settings)
        query, key, _ = qkv.split([self.heads, self.kv_heads, self.kv_heads], dim=1)
        query.copy_(query_norm(query.contiguous()))
        key.copy_(key_norm(key.contiguous()))
        return None


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class SelfAttention(nn.Module):
    """The usual attention block: `q_proj`, `k_proj`, `v_proj` and `o_proj`.

    `head_norms` adds `q_norm` and `k_norm`, of the class `norm`. `sinks` adds a parameter of that
    name. With `output_gate`, `q_proj` gives a gate behind each query head, and the head's result
    is multiplied by its sigmoid.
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
        soft_cap: float | None = None,
        sinks: bool = False,
        output_gate: bool = False,
        norm: type[RMSNorm] = RMSNorm,
    ) -> None:
        super().__init__()
        hidden, heads, dim = config.hidden_size, config.num_attention_heads, head_dim_of(config)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        self._has_gate, query_dim = output_gate, 2 * dim if output_gate else dim
        self.qkv_proj = QKVLinear(
            context, hidden, heads, kv_heads, dim, bias=qkv_bias, query_dim=query_dim
        )
        self.sinks = context.parameter(heads, dtype=torch.float32) if sinks else None
        scores: Any = {"scale": scale, "window": window, "soft_cap": soft_cap, "sinks": self.sinks}
        self.attention = Attention(context, heads, kv_heads, dim, rotary=rotary, **scores)
        self.o_proj = RowLinear(context, heads * dim, hidden, bias=output_bias)
        self._has_head_norms = head_norms
        if head_norms:
            self.q_norm = norm(context, dim, config.rms_norm_eps)
            self.k_norm = norm(context, dim, config.rms_norm_eps)

    @property
    def query_and_key_norms(self) -> tuple[Norm, Norm] | None:
        return (self.q_norm, self.k_norm) if self._has_head_norms else None

    def forward(
        self, x: Tensor, batch: Batch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + attention(norm(x))`. `residual` may be overwritten."""
        qkv, head_norms = self.qkv_proj(x, norm), self.query_and_key_norms
        if not self._has_gate:
            return self.o_proj(self.attention(qkv, batch, head_norms), residual)
        qkv, end = qkv.view(len(qkv), -1, self.attention.head_dim), 2 * self.attention.heads
        mixed = self.attention(torch.cat([qkv[:, :end:2], qkv[:, end:]], 1), batch, head_norms)
        return self.o_proj(mixed * qkv[:, 1:end:2].sigmoid().flatten(1), residual)
