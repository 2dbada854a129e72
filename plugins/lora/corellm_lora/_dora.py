"""DoRA's share of an adapter, which comes down to one factor for each output."""

import torch
from torch import Tensor

from corellm.layers import upload
from corellm_lora._targets import Target, Update

_CHUNK = 2**23  # elements of the merged matrix that exist at once


def gains(target: Target, update: Update) -> Tensor:
    """`magnitude / norm(W + scale * b @ a)` for this rank's outputs, in float32 on the device.

    If the target's inputs are split over the ranks, all of them must call this together.
    """
    assert update.magnitude is not None
    weight = target.weight
    parts = update.a[:, target.inputs], update.b[target.outputs], update.magnitude[target.outputs]
    a, b, magnitude = (upload(part.float().contiguous().numpy(), weight.device) for part in parts)
    rows = max(1, _CHUNK // max(1, target.depth))
    squares = torch.cat(
        [
            torch.addmm(base.float(), left, a, alpha=update.scale).square_().sum(dim=1)
            for base, left in zip(weight.split(rows), b.split(rows), strict=True)
        ]
    )
    if target.depth < target.shape[1]:
        target.layer.group.sum(squares)
    return magnitude / squares.sqrt_()
