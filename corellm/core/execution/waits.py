"""Calls that wait for a whole GPU. One would spoil a graph that another thread is capturing."""

import threading

import torch

not_capturing = threading.RLock()  # A capture holds this.


def synchronize(device: torch.device | None = None) -> None:
    with not_capturing:
        torch.cuda.synchronize(device)


def empty_cache() -> None:
    with not_capturing:
        torch.cuda.empty_cache()
