"""Applies masks to logits, on their device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from corellm.layers import upload


def apply_masks(logits: Tensor, masks: Tensor, targets: Sequence[int], known: int) -> None:
    """Row `targets[i]` keeps the tokens below `known` whose bits are set in `masks[i]`.

    `masks` is int32, on the host. On a GPU this does not wait for the device.
    """
    if logits.is_cuda:
        from corellm_guided._kernel import mask_logits

        rows = upload(np.array(targets, np.int64), logits.device)
        mask_logits(logits, masks.to(logits.device, non_blocking=True), rows, known)
        return
    for mask, target in zip(masks.numpy(), targets, strict=True):
        banned = np.unpackbits((~mask).view(np.uint8), count=known, bitorder="little").view(bool)
        logits[target, :known].masked_fill_(torch.from_numpy(banned).to(logits.device), -torch.inf)
        logits[target, known:] = -torch.inf


def warm_up(device: torch.device) -> None:
    """Compile the kernel now, so that the step loop never does."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            logits = torch.zeros(1, 32, dtype=torch.float32, device=device)
            apply_masks(logits, torch.zeros(1, 1, dtype=torch.int32, device="cpu"), [0], 32)
