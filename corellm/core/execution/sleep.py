"""Gives a rank's weights and caches back to the device for a while."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from math import prod
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from corellm.core.execution import waits
from corellm.core.execution.regions import CudaRegion, HostRegion
from corellm.layers import Model
from corellm.layers.context import Allocator
from corellm.layers.stored import stored_tensors

WEIGHTS, KV_CACHE = "weights", "kv_cache"
SMALLEST = 2**20  # bytes. Smaller tensors stay, since a GPU maps its memory in units of 2 MiB.
Region = HostRegion | CudaRegion


class SleepingAllocator(Allocator):
    def __init__(self) -> None:
        super().__init__()
        self._regions: WeakKeyDictionary[torch.UntypedStorage, Region] = WeakKeyDictionary()
        self._released: dict[str, list[tuple[Region, Tensor | None]]] = {}  # with any copy

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if (size := prod(shape) * dtype.itemsize) < SMALLEST:
            return super().empty(shape, dtype, device)
        region = CudaRegion(size, device) if device.type == "cuda" else HostRegion(size)
        tensor = region.tensor().view(dtype).view(shape)
        self._storages.add(storage := tensor.untyped_storage())
        self._regions[storage] = region
        return tensor

    def bytes_in_regions(self) -> int:
        return sum(region.size for region in self._regions.values())

    def sleep(self, model: Model, caches: Collection[Tensor], level: int) -> None:
        """Level 2 forgets what the model can load again. All other weights are kept on the host."""
        regions = dict(self._regions)
        of_caches = [regions.pop(s) for t in caches if (s := t.untyped_storage()) in regions]
        if KV_CACHE not in self._released:
            self._release(KV_CACHE, [(region, None) for region in of_caches])
        if WEIGHTS in self._released:
            return
        lost = set()
        for name, parts in stored_tensors(model).items() if level == 2 else ():
            if own := regions.keys() & {part.target.untyped_storage() for part in parts}:
                lost |= own
                model._unloaded.add(name)
        self._release(
            WEIGHTS,
            [
                (region, None if storage in lost else region.tensor().cpu())
                for storage, region in regions.items()
                if storage in lost or isinstance(region, CudaRegion)
            ],
        )
        waits.empty_cache()

    def _release(self, tag: str, regions: list[tuple[Region, Tensor | None]]) -> None:
        self._released[tag] = regions
        for region, _ in regions:
            region.release()

    def wake(self, tag: str, on_any_rank: Callable[[bool], bool]) -> bool:
        """False if a rank's memory does not suffice. Each then gives back what it has taken."""
        waits.empty_cache()  # A trainer in this process may hold memory that it has freed.
        regions, restored = self._released.get(tag, []), []
        with suppress(torch.OutOfMemoryError):
            for region, _ in regions:
                region.restore()
                restored.append(region)
        if on_any_rank(len(restored) < len(regions)):
            for region in restored:
                region.release()
            return False
        for region, copy in self._released.pop(tag, ()):
            if copy is not None:
                region.tensor().copy_(copy)
        return True

    @property
    def asleep(self) -> Collection[str]:
        return self._released.keys()
