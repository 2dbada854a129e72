"""CUDA graphs: which step sizes get one, and their capture."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from corellm._interpreter import no_collections
from corellm.core.execution import waits

K = TypeVar("K")

MAX_GRAPH_TOKENS = 4096  # past this, padding would cost more than launches do
_MAX_FULL_TOKENS = 16384


def graph_sizes(most: int, smallest: int, per_doubling: int = 4) -> list[int]:
    """Padded sizes that cover 1 to `most` tokens. The gaps between them grow with the size."""
    sizes, size = [], smallest
    while size < min(most, MAX_GRAPH_TOKENS):
        sizes.append(size)
        size += size if size < 8 else max(8, smallest, 2 ** (size.bit_length() - 1) // per_doubling)
    return [*sizes, min(most, MAX_GRAPH_TOKENS)]


def with_full_size(sizes: list[int], budget: int) -> list[int]:
    """Add the size of a full step, which is most steps while prompts are waiting."""
    return [*sizes, budget] if sizes[-1] < budget <= _MAX_FULL_TOKENS else sizes


def padded_size(sizes: list[int], tokens: int) -> int | None:
    """The size of the graph for `tokens`, or None if there is none that wastes little."""
    index = bisect_left(sizes, tokens)
    if index == len(sizes) or sizes[index] > max(MAX_GRAPH_TOKENS, tokens * 1.03):
        return None
    return sizes[index]


class GraphSet(dict[K, torch.cuda.CUDAGraph]):
    """Graphs that share their memory, so each must copy its results to buffers outside it."""

    def __init__(self) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Mapping[K, Callable[[], object]]) -> None:
        """Record each function, in order. Its kernels must be compiled already."""
        # A collection could close another engine, whose wait for the device would spoil a capture.
        with waits.not_capturing, no_collections():
            waits.synchronize()
            # torch keeps a cuBLAS workspace for each stream, for good. One made in a capture would
            # keep these graphs' memory alive, and a later engine's graphs would write to it.
            torch._C._cuda_clearCublasWorkspaces()
            try:
                for key, function in work.items():
                    self[key] = self._record(function)  # A graph that Ctrl-C cuts short is dropped.
            finally:
                torch._C._cuda_clearCublasWorkspaces()

    def _record(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # Other threads, and their engines, may go on using the device meanwhile.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        return graph


class Graphs:
    """All the CUDA graphs of one rank."""

    def __init__(self) -> None:
        self._sets: list[GraphSet] = []

    def new_set(self) -> GraphSet:
        self._sets.append(GraphSet())
        return self._sets[-1]

    def destroy(self) -> None:
        for graphs in reversed(self._sets):
            while graphs:
                graphs.popitem()[1].reset()
