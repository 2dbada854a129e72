"""CUDA graphs: which step sizes get one, and their capture."""

from bisect import bisect_left
from collections.abc import Callable, Hashable

import torch

MAX_GRAPH_TOKENS = 2048  # past this, padding would cost more than launches do
_MAX_FULL_TOKENS = 16384


def graph_sizes(most: int, smallest: int) -> list[int]:
    """Padded sizes that cover 1 to `most` tokens. Large ones are a quarter apart at most."""
    sizes, size = [], smallest
    while size < min(most, MAX_GRAPH_TOKENS):
        sizes.append(size)
        size += size if size < 8 else max(8, smallest, 2 ** (size.bit_length() - 3))
    return [*sizes, min(most, MAX_GRAPH_TOKENS)]


def with_full_size(sizes: list[int], budget: int) -> list[int]:
    """Add the size of a full step, which is most steps while prompts are waiting."""
    return [*sizes, budget] if sizes[-1] < budget <= _MAX_FULL_TOKENS else sizes


def padded_size(sizes: list[int], tokens: int) -> int | None:
    index = bisect_left(sizes, tokens)
    if index == len(sizes) or sizes[index] > max(MAX_GRAPH_TOKENS, tokens * 1.03):
        return None
    return sizes[index]


class Graphs:
    """Graphs that share one memory pool, so only one may run at a time, and each leaves no result
    in it."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, key: Hashable, run: Callable[[], object]) -> None:
        """Record `run`, whose kernels must be compiled already."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, and their engines, may go on using the device meanwhile.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        self._graphs[key] = graph

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()


def drop_cublas_workspaces() -> None:
    """Call this before and after capturing.

    torch keeps a workspace for each stream, for good. One that is made during a capture lies in the
    graphs' pool, which it would keep alive, and where a later engine's graphs would write.
    """
    torch._C._cuda_clearCublasWorkspaces()
