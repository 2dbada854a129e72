"""The cache of a model with recurrent states, whose prefix hits need snapshots of those states."""

from dataclasses import dataclass, field
from itertools import takewhile

from corellm.core.scheduling.geometry import CacheGeometry
from corellm.core.scheduling.kv_cache import KVCacheManager
from corellm.core.scheduling.request import Request
from corellm.core.scheduling.state_pool import StatePool
from corellm.core.step import BlockUpdate

# Snapshots are taken at these positions, and then at each multiple of the last.
INTERVALS = 512, 1024, 2048, 4096
# In the next turn, a chat template may write the end of this turn's prompt differently.
UNSTABLE_END = 8
# Saving fewer tokens than this is not worth a further step for the prompt.
LEAST_SAVING = 64


@dataclass
class _Held:
    row: int
    stops: list[int]
    """The positions at which its prompt ends a chunk for a snapshot, in order."""
    taken: dict[int, int] = field(default_factory=dict)
    """By position: the rows of snapshots whose step is not committed yet."""


class StateCacheManager(KVCacheManager):
    """A chat's next turn needs a request's latest snapshot, so that is kept while it runs."""

    pool: StatePool

    def __init__(self, geometry: CacheGeometry, prefix_caching: bool, peeks: bool = False) -> None:
        super().__init__(geometry, prefix_caching, peeks)
        self.pool = StatePool(geometry.num_blocks, geometry.blocks_per_state)
        self._held: dict[int, _Held] = {}  # by request id

    def _longest_hit(self, hashes: list[bytes]) -> int:
        has_snapshot = self.pool.snapshots.__contains__
        return max((n for n, each in enumerate(hashes, 1) if has_snapshot(each)), default=0)

    def _will_lengthen(self, hashes: list[bytes], hit: int) -> bool:
        """One that only computes cached blocks again helps only with a snapshot among them."""
        if hashes[hit] not in self.pool.cached[0]:
            return super()._will_lengthen(hashes, hit)
        for owner in {*filter(None, map(self._in_progress.get, hashes[hit:]))}:
            held = self._held[owner.id]
            for end in (stop // self.block_size for stop in (*held.taken, *held.stops)):
                is_shared = (
                    hit < end <= len(hashes) and owner.block_hashes[end - 1] == hashes[end - 1]
                )
                if is_shared and not owner.sits_out:
                    return True
        return False

    def _begin(self, request: Request, slot: int, hit: int) -> bool:
        # The snapshot may be evicted before the step runs. Its copy is made first even so.
        source = self.pool.use_snapshot(request.block_hashes[hit - 1]) if hit else None
        if (row := self.pool.take_state()) is None:
            return False
        self._held[request.id] = _Held(row, self._stops(request, hit * self.block_size))
        self.pool.want(request.id, request.block_hashes[hit - 1] if hit else None)
        self.changes.blocks.append(BlockUpdate(len(self._groups), slot, 0, [row]))
        self.changes.new_states.append((row, source))
        return True

    def _stops(self, request: Request, start: int) -> list[int]:
        """At intervals, near the prompt's end, and where the prompt leaves an earlier one."""
        if not self.prefix_caching:
            return []
        size, length = self.block_size, request.num_prompt_tokens
        stops = [*INTERVALS, *range(0, length, INTERVALS[-1]), length - UNSTABLE_END]
        known = takewhile(self.pool.cached[0].__contains__, request.block_hashes)
        if (shared := min(len([*known]) * size, length - 1)) >= start + LEAST_SAVING:
            stops.append(shared)
        aligned = {stop // size * size for stop in stops if stop < length}
        return sorted(stop for stop in aligned if stop > start)

    def cut_chunk(self, request: Request, start: int, count: int) -> int:
        held = self._held[request.id]
        if not held.stops or held.stops[0] > start + count:
            return count
        stop = held.stops.pop(0)
        if (row := self.pool.take_state()) is None:
            return self.cut_chunk(request, start, count)
        held.taken[stop] = row
        self.changes.snapshots.append((row, held.row))
        return stop - start

    def publish(self, request: Request) -> None:
        super().publish(request)
        if row := self._held[request.id].taken.pop(request.num_computed, None):
            end = request.num_published  # None if the prefix cache was reset meanwhile
            prefix_hash = request.block_hashes[end - 1] if end else None
            self.pool.release_state(row, prefix_hash)
            self.pool.want(request.id, prefix_hash)

    def _renew_copies(self, request: Request) -> None:
        """Count the cached copy of each of a request's blocks as just used.

        A request computes a cached block again if no snapshot lets it skip that block. The cache
        keeps the older copy, and the request's own snapshots are useless once that is evicted.
        """
        published = request.block_hashes[: request.num_published or 0]
        for block_hash, block in zip(published, request.blocks[0], strict=False):
            if (copy := self.pool.cached[0].get(block_hash)) is None:
                self.pool.publish(0, block_hash, block)
            elif copy != block:
                self.pool.share([copy])
                self.pool.release([copy])

    def release(self, request: Request) -> None:
        self._renew_copies(request)
        super().release(request)
        self.pool.want(request.id, None)
        held = self._held.pop(request.id)
        for row in (held.row, *held.taken.values()):
            self.pool.release_state(row)
