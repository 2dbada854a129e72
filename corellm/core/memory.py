"""One engine's memory budget on one device, and the size of the KV pool that it leaves."""

import logging

import psutil
import torch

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
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(settings.device)
            allowed = int(total * settings.gpu_memory_utilization)
            self._baseline = torch.cuda.memory_reserved(settings.device)
            self._limit = min(allowed, free) - _OUTSIDE_TORCH
            self._origin = (
                f"gpu_memory_utilization={settings.gpu_memory_utilization} allows {_gib(allowed)} "
                f"of {_gib(total)}, {_gib(free)} was free, and CUDA takes {_gib(_OUTSIDE_TORCH)}"
            )
        else:
            self._limit = psutil.virtual_memory().available // settings.tensor_parallel_size
            self._origin = f"{_gib(self._limit)} of main memory is available"
        self._weights = 0

    def used(self) -> int:
        if self._on_gpu:
            return torch.cuda.memory_reserved(self._settings.device) - self._baseline
        return self._weights

    def take_weights(self, size: int) -> None:
        self._weights += size
        if self._weights > self._limit:
            raise self.error(f"The weights need {_gib(self._weights)}")

    def error(self, need: str) -> InsufficientMemoryError:
        more = "raise gpu_memory_utilization" if self._on_gpu else "use dtype='bfloat16'"
        return InsufficientMemoryError(
            f"{need}, but {self._origin}. Free some memory, {more}, lower max_model_len, "
            "max_num_seqs or max_num_batched_tokens, or use more devices or a smaller model."
        )

    def pool_blocks(self, bytes_per_block: int, headroom: int) -> int:
        """The KV pool's size, once all else is allocated. `headroom` is kept for steps to use."""
        settings = self._settings
        context = -(-settings.max_model_len // settings.block_size)
        if bytes_per_block == 0:  # the model keeps no KV, so blocks only need to be counted
            return settings.num_blocks_override or settings.max_num_seqs * context
        taken = self.used() + headroom
        room = (self._limit - taken) // bytes_per_block - 1  # less the null block
        needed = context if settings.max_model_len_was_given else 1

        if settings.num_blocks_override:
            blocks = needed = settings.num_blocks_override
        elif settings.kv_cache_memory_bytes:
            blocks = settings.kv_cache_memory_bytes // bytes_per_block
            if blocks < needed:
                raise InsufficientMemoryError(
                    f"kv_cache_memory_bytes={settings.kv_cache_memory_bytes} holds "
                    f"{blocks * settings.block_size} tokens, and max_model_len is "
                    f"{settings.max_model_len}. Raise the first to {context * bytes_per_block}, "
                    "or lower the second."
                )
            needed = blocks
        else:
            low, high = (size // bytes_per_block for size in _CPU_POOL)
            wanted = room if self._on_gpu else max(needed, min(max(low, context), high))
            blocks = min(room, wanted, max(_AMPLE_BLOCKS, settings.max_num_seqs * context))
        if room < needed:
            raise self.error(
                f"The model and its steps need {_gib(taken)}, and a KV pool of "
                f"{needed * settings.block_size} tokens another {_gib(needed * bytes_per_block)}"
            )
        if blocks < context and not settings.num_blocks_override and settings.rank == 0:
            logger.warning(
                "The KV pool holds %d tokens, so no request can reach the model's %d. Set "
                "kv_cache_memory_bytes or max_model_len to choose.",
                blocks * settings.block_size,
                settings.max_model_len,
            )
        return blocks
