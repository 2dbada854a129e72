"""Qwen2.5-VL's encoder, on the weights of transformers' modules.

Most of its layers attend within small windows. transformers takes those one at a time, and waits
for the device in every layer. Here windows of one size run together, and nothing waits.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from corellm.layers import upload

_ALIGNMENT = 16  # The published MLPs' width is no multiple of 8, which the fastest products need.
# cuDNN is left out, since it would compile a kernel for each new size of image.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
Runs = Sequence[tuple[int, int]]
"""For each size of window, how many a frame has, and the patches in each."""


@sdpa_kernel(_BACKENDS)
def see(visual: Any, pixels: Tensor, grid: Tensor) -> Tensor:
    """One item's [patches, values], and its frames, height and width, to [tokens, hidden]."""
    config, (frames, height, width), device = visual.config, grid.tolist(), pixels.device
    merge = config.spatial_merge_size
    order, runs = _sort_by_window(height // merge, width // merge, config)
    turns = upload(_turns(order, width // merge, config), device)
    order = upload(order, device)
    x = pixels.view(frames, len(order), -1)[:, order].view(frames, height * width, -1)
    x = F.linear(x, visual.patch_embed.proj.weight.flatten(1))
    for index, block in enumerate(visual.blocks):
        windows = [(1, height * width)] if index in config.fullatt_block_indexes else runs
        x += _attend(block.attn, _normalize(block.norm1, x), turns, windows)
        x += _mlp(block.mlp, _normalize(block.norm2, x), config.hidden_act)
    merged = visual.merger(x).view(frames, len(order), -1)
    return torch.empty_like(merged).index_copy_(1, order, merged).flatten(0, 1)


def _sort_by_window(rows: int, columns: int, config: Any) -> tuple[Tensor, Runs]:
    """A frame's tokens, window after window. The windows at its edges may be smaller."""
    side = config.window_size // config.spatial_merge_size // config.patch_size
    window = (torch.arange(rows)[:, None] // side * columns + torch.arange(columns) // side).ravel()
    sizes = window.bincount()[window]
    order = (sizes * len(window) + window).argsort(stable=True)
    each, tokens = (values.tolist() for values in sizes.unique(return_counts=True))
    patches = config.spatial_merge_size**2  # in one token
    return order, [(n // size, size * patches) for size, n in zip(each, tokens, strict=True)]


def _turns(order: Tensor, columns: int, config: Any) -> Tensor:
    """Each patch's cosines, and then its sines. Half of a head turns by row, and half by column."""
    merge, half = config.spatial_merge_size, config.hidden_size // config.num_heads // 2
    within = torch.cartesian_prod(torch.arange(merge), torch.arange(merge))
    places = torch.stack([order // columns, order % columns], 1)[:, None] * merge + within
    base = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
    angles = (places[..., None] / base ** (torch.arange(0, half, 2) / half)).view(-1, 1, 1, half)
    return torch.cat([angles.cos(), angles.sin()], -1)


def _normalize(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


def _turn(qkv: Tensor, turns: Tensor) -> None:
    """Turn the queries and keys of [frames, patches, 3, heads, size], in place."""
    if qkv.is_cuda:
        from corellm_multimodal._kernels import turn

        turn(qkv, turns)
        return
    both, (cos, sin) = qkv[:, :, :2], turns.chunk(2, -1)
    low, high = both.chunk(2, -1)
    both.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))


def _attend(attention: Any, x: Tensor, turns: Tensor, windows: Runs) -> Tensor:
    qkv = attention.qkv(x).unflatten(2, (3, attention.num_heads, -1))
    _turn(qkv, turns)
    sizes = [count * size for count, size in windows]
    by_size = [part.split(sizes, 1) for part in qkv.unbind(2)]
    mixed = []
    for (_, size), *parts in zip(windows, *by_size, strict=True):
        heads = [part.reshape(-1, size, *part.shape[2:]).transpose(1, 2) for part in parts]
        result = F.scaled_dot_product_attention(*heads).transpose(1, 2)
        mixed.append(result.reshape(len(x), -1, x.shape[2]))
    return attention.proj(torch.cat(mixed, 1))


def _mlp(mlp: Any, x: Tensor, activation: str) -> Tensor:
    more, gate, up = -mlp.intermediate_size % _ALIGNMENT, mlp.gate_proj, mlp.up_proj
    zeros = x.new_zeros(more, x.shape[2])
    weight = torch.cat([gate.weight, zeros, up.weight, zeros])
    down = F.pad(mlp.down_proj.weight, (0, more))
    both = F.linear(x, weight, torch.cat([gate.bias, zeros[:, 0], up.bias, zeros[:, 0]]))
    return F.linear(_gate(mlp, both, activation), down, mlp.down_proj.bias)


def _gate(mlp: Any, both: Tensor, activation: str) -> Tensor:
    if both.is_cuda and activation == "silu":
        from corellm.kit.gpu import silu_gate

        return silu_gate(both.flatten(0, 1)).unflatten(0, both.shape[:2])
    gate, up = both.chunk(2, -1)
    return mlp.act_fn(gate) * up
