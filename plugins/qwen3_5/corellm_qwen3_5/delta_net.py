"""Gated DeltaNet: the block that stands in for attention in three layers out of four."""

from typing import Any

import torch
from torch import Tensor, nn

from corellm.errors import ModelLoadError
from corellm.layers import (
    Batch,
    ColumnLinear,
    GatedDeltaRule,
    GatedRMSNorm,
    LayerContext,
    RMSNorm,
    RowLinear,
    ShortConvolution,
)

_STATE_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class DeltaNet(nn.Module):
    """Qwen3.5 stores the queries, keys and values, the output's gate `z`, `b` and `a` apart."""

    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__()
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        dims = config.linear_key_head_dim, config.linear_value_head_dim
        keys, values = key_heads * dims[0], heads * dims[1]
        if config.hidden_act not in ("silu", "swish"):
            raise ModelLoadError(f"hidden_act is {config.hidden_act!r}, and must be 'silu'.")
        if (name := getattr(config, "mamba_ssm_dtype", None) or "float32") not in _STATE_TYPES:
            raise ModelLoadError(f"mamba_ssm_dtype is {name!r}. Use one of {[*_STATE_TYPES]}.")
        self.rule = GatedDeltaRule(context, key_heads, heads, *dims, state_dtype=_STATE_TYPES[name])
        self.in_proj = ColumnLinear(context, config.hidden_size, self.stored(keys, values, heads))
        self.conv1d = ShortConvolution(context, (keys, keys, values), config.linear_conv_kernel_dim)
        self.norm = GatedRMSNorm(context, dims[1], config.rms_norm_eps)
        self.out_proj = RowLinear(context, values, config.hidden_size)
        self._sizes = [size // context.group.size for size in (keys, keys, values, values)]

    def stored(self, keys: int, values: int, heads: int) -> dict[str, Any]:
        sizes = {"qkv": (keys, keys, values), "z": values, "b": heads, "a": heads}
        return {f"in_proj_{name}": size for name, size in sizes.items()}

    def project(self, x: Tensor, norm: RMSNorm) -> Tensor:
        return self.in_proj(x, norm)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm, residual: Tensor) -> Tensor:
        sizes = [sum(self._sizes[:3]), self._sizes[3], 2 * self.rule.heads]
        qkv, z, gates = self.project(x, norm).split(sizes, dim=1)
        mixed = self.rule(self.conv1d(qkv, batch), gates, batch)
        return self.out_proj(self.norm(mixed, z), residual)


class InterleavedDeltaNet(DeltaNet):
    """Qwen3-Next stores all that belongs to one key head side by side."""

    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__(context, config)
        order, first, key_heads = [], 0, self.rule.key_heads
        for sizes in self._sizes, [self.rule.heads] * 2:
            by_head = torch.arange(first, first := first + sum(sizes)).view(key_heads, -1)
            order += [part.flatten() for part in by_head.split([n // key_heads for n in sizes], 1)]
        self._order = torch.cat(order).to(context.device)

    def stored(self, keys: int, values: int, heads: int) -> dict[str, Any]:
        return {"in_proj_qkvz": 2 * keys + 2 * values, "in_proj_ba": 2 * heads}

    def project(self, x: Tensor, norm: RMSNorm) -> Tensor:
        return self.in_proj(x, norm).index_select(1, self._order)
