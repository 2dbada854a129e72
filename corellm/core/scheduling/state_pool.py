"""A block pool whose memory also holds recurrent states."""

from collections import OrderedDict
from collections.abc import Iterable

from corellm.core.scheduling.block_pool import BlockPool


class StatePool(BlockPool):
    """The blocks are divided into rows of `size`, numbered from 1.

    At any time a row holds one state, or is split into blocks. A row that no request uses can
    become either. The running requests' blocks must not spread over every row, which would leave
    none for a state. So whole rows are evicted for new blocks, until only a reserve is left. Single
    blocks are evicted after that.
    """

    def __init__(self, num_blocks: int, size: int) -> None:
        super().__init__(num_blocks)
        self._size, rows = size, num_blocks // size
        self._empty = list(range(num_blocks, rows * size, -1))  # These fill no whole row.
        self._unused = OrderedDict.fromkeys(range(1, rows + 1))  # the longest unused first
        self._reserve = rows // 8
        self._num_whole = rows  # the unused rows that are not split
        self._holds = {rows + 1: 1}  # for each split row, how often requests hold its blocks
        self.snapshots: dict[bytes, int] = {}  # a prefix's hash to the row with the state after it
        self._hash_of: dict[int, bytes] = {}
        self.wanted: dict[int, bytes] = {}  # by request id: a snapshot that is evicted last

    @property
    def num_free(self) -> int:
        return super().num_free + self._num_whole * self._size

    def take_state(self) -> int | None:
        """Return the row that has been unused for longest, and forget what was cached in it.

        A wanted snapshot's row is taken only if there is no other.
        """
        if not self._unused:
            return None
        wanted = set(self.wanted.values())
        others = (row for row in self._unused if self._hash_of.get(row) not in wanted)
        row = next(others, next(iter(self._unused)))
        del self._unused[row]
        if self._holds.pop(row, None) is None:
            self._num_whole -= 1
            self._forget_snapshot(row)
            return row
        blocks = self._blocks_in(row)
        self._empty = [block for block in self._empty if block not in blocks]
        for block in filter(self._idle.__contains__, blocks):
            self._evict(block)
        return row

    def release_state(self, row: int, prefix_hash: bytes | None = None) -> None:
        """With `prefix_hash`, the row is kept as that prefix's snapshot until it is needed."""
        self._num_whole += 1
        self._unused[row] = None
        if prefix_hash is not None and self.snapshots.setdefault(prefix_hash, row) == row:
            self._hash_of[row] = prefix_hash
        else:
            self._unused.move_to_end(row, last=False)

    def use_snapshot(self, prefix_hash: bytes) -> int:
        """Return a snapshot's row, which is now the most recently used."""
        self._unused.move_to_end(row := self.snapshots[prefix_hash])
        return row

    def want(self, request_id: int, prefix_hash: bytes | None) -> None:
        """Name the snapshot that a request wants. The one it wanted before counts as just used."""
        if (before := self.wanted.pop(request_id, None)) and before in self.snapshots:
            self.use_snapshot(before)
        if prefix_hash is not None:
            self.wanted[request_id] = prefix_hash

    def take(self) -> int:
        may_split = len(self._unused) > self._reserve or not self._idle
        if not self._empty and may_split and (row := self.take_state()):
            self._holds[row], self._empty = 0, [*reversed(self._blocks_in(row))]
        self._hold(block := super().take())
        return block

    def share(self, blocks: Iterable[int]) -> None:
        super().share(blocks := list(blocks))
        for block in blocks:
            self._hold(block)

    def release(self, blocks: Iterable[int]) -> None:
        super().release(blocks := list(blocks))
        for row in map(self._row_of, blocks):
            self._holds[row] -= 1
            if self._holds[row] == 0:
                self._unused[row] = None

    def forget(self) -> None:
        super().forget()
        self.snapshots.clear()
        self._hash_of.clear()

    def _hold(self, block: int) -> None:
        self._holds[row := self._row_of(block)] += 1
        self._unused.pop(row, None)

    def _forget_snapshot(self, row: int) -> None:
        if row in self._hash_of:
            del self.snapshots[self._hash_of.pop(row)]

    def _row_of(self, block: int) -> int:
        return -(-block // self._size)

    def _blocks_in(self, row: int) -> range:
        return range((row - 1) * self._size + 1, row * self._size + 1)
