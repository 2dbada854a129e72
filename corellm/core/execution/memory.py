"""One engine's memory budget on one device, and the size of the KV pool that it leaves."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from corellm.core.execution import waits
from corellm.core.scheduling.geometry import CacheGeometry
from corellm.core.settings import Settings
from corellm.errors import InsufficientMemoryError

logger = logging.getLogger("corellm")

GIB = 2**30
_OUTSIDE_TORCH = GIB  # the CUDA context, compiled kernels and the graphs themselves
_CPU_POOL = GIB, 4 * GIB  # the default holds one full context, within these bounds
_AMPLE_BLOCKS = 2**16  # a tiny model would otherwise get millions


def _gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"


class MemoryBudget:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._on_gpu = settings.device.type == "cuda"
        if self._on_gpu:
            waits.empty_cache()
            free, total = torch.cuda.mem_get_info(settings.device)
            allowed = int(total * settings.gpu_memory_utilization)
            self._baseline = torch.cuda.memory_reserved(settings.device)
            self._limit = min(allowed, free) - _OUTSIDE_TORCH
            self._origin = (
                f"gpu_memory_utilization={settings.gpu_memory_utilization} allows {_gib(allowed)} "
                f"of {_gib(total)}, {_gib(free)} was free, and CUDA takes {_gib(_OUTSIDE_TORCH)}"
            )
        else:
            self._limit = psutil.virtual_memory().available // settings.num_ranks
            self._origin = f"{_gib(self._limit)} of main memory is available"
        self._weights = 0
        self.outside_torch: Callable[[], int] = lambda: 0  # bytes that torch's own count misses

    def used(self) -> int:
        if self._on_gpu:
            reserved = torch.cuda.memory_reserved(self._settings.device)
            return reserved - self._baseline + self.outside_torch()
        return self._weights

    def check_weights(self, size: int) -> None:
        """`size` is the bytes of all the weights that the rank has allocated so far."""
        self._weights = size
        if self._weights > self._limit:
            raise self.error(f"The weights need {_gib(self._weights)}")

    @contextmanager
    def fitting(self, what: str) -> Iterator[None]:
        """Turn running out of memory into an error that says what to change."""
        try:
            yield
        except RuntimeError as error:
            # torch has an error type for this on a GPU, and only a message on the CPU.
            if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise self.error(f"{what} need more memory than there is") from error
            raise

    def error(self, need: str) -> InsufficientMemoryError:
        more = "raise gpu_memory_utilization" if self._on_gpu else "use dtype='bfloat16'"
        return InsufficientMemoryError(
            f"{need}, but {self._origin}. Free some memory, {more}, lower max_model_len, "
            "max_num_seqs or max_num_batched_tokens, or use more devices or a smaller model."
        )

    def longest_possible(self, bytes_per_token: int, groups: int) -> int:
        """A length that no request can pass, known before the pool is sized.

        `bytes_per_token` counts the layers that keep all their tokens.
        """
        settings = self._settings
        if bytes_per_token == 0:
            return settings.max_model_len
        default = self._limit if self._on_gpu or settings.max_model_len_was_given else _CPU_POOL[1]
        tokens = (settings.kv_cache_memory_bytes or default) // bytes_per_token
        if settings.num_blocks_override:
            tokens = settings.num_blocks_override * groups * settings.block_size
        return min(settings.max_model_len, tokens + 1)  # The last token needs no KV.

    def size_cache(self, geometry: CacheGeometry, bytes_per_block: int, headroom: int) -> int:
        """The pool's blocks, once all else is allocated. `headroom` is kept for steps."""
        # To users, a block holds its tokens in every layer. That is one block for each group.
        groups, state = len(geometry.windows), geometry.blocks_per_state
        context = -(-geometry.blocks_needed(self._settings.max_model_len) // groups)
        taken = self.used() + headroom + state * bytes_per_block  # padding has a state too
        return groups * self._count_blocks(context, state, groups * bytes_per_block, taken)

    def _count_blocks(self, context: int, state: int, block_bytes: int, taken: int) -> int:
        """A request of `max_model_len` needs `context` blocks, of which `state` hold its states."""
        settings = self._settings
        if block_bytes == 0:  # The model keeps no KV, so blocks only need to be counted.
            return settings.num_blocks_override or settings.max_num_seqs * context
        room = (self._limit - taken) // block_bytes - 2  # less the two special blocks
        needed = context if settings.max_model_len_was_given else state + 1

        if settings.num_blocks_override:
            blocks = needed = settings.num_blocks_override
            if blocks <= state:
                raise InsufficientMemoryError(
                    f"num_gpu_blocks_override is {blocks}, and one request's recurrent states "
                    f"alone take {state} blocks. Raise it."
                )
        elif settings.kv_cache_memory_bytes:
            blocks = settings.kv_cache_memory_bytes // block_bytes
            if blocks < needed:
                raise InsufficientMemoryError(
                    f"kv_cache_memory_bytes={settings.kv_cache_memory_bytes} holds "
                    f"{max(0, blocks - state) * settings.block_size} tokens, and max_model_len is "
                    f"{settings.max_model_len}. Raise the first to {context * block_bytes}, "
                    "or lower the second."
                )
            needed = blocks
        else:
            low, high = (size // block_bytes for size in _CPU_POOL)
            wanted = room if self._on_gpu else max(needed, min(max(low, context), high))
            blocks = min(room, wanted, max(_AMPLE_BLOCKS, settings.max_num_seqs * context))
        if room < needed:
            raise self.error(
                f"The model and its steps need {_gib(taken)}, and a KV pool of "
                f"{needed * settings.block_size} tokens another {_gib(needed * block_bytes)}"
            )
        if blocks < context and not settings.num_blocks_override and settings.rank == 0:
            logger.warning(
                "The KV pool holds %d tokens, so no request can reach the model's %d. Set "
                "kv_cache_memory_bytes or max_model_len to choose.",
                (blocks - state) * settings.block_size,
                settings.max_model_len,
            )
        return blocks
