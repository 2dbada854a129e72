"""What the kernels need to know of the GPU that they run on."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    multiprocessors: int
    generation: int
    """The major number of an NVIDIA GPU's compute capability, and 0 for any other device."""
    is_interpreter: bool = False

    @property
    def is_roomy(self) -> bool:
        """Whether a program can have as much shared memory as on an H100."""
        return self.generation in (9, 10)


@cache
def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(4, 0, is_interpreter=True)
    about = torch.cuda.get_device_properties(device)
    return Gpu(about.multi_processor_count, about.major if torch.version.hip is None else 0)


@contextmanager
def preparing_triton() -> Iterator[None]:
    """Triton hashes its own files for half a second before its first kernel. Do that meanwhile."""
    from triton.runtime.cache import triton_key

    with ThreadPoolExecutor(1, "corellm-triton") as pool:
        pool.submit(triton_key)
        yield
