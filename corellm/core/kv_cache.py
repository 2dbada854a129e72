"""Decides which KV blocks each request holds, and which are kept for later requests to reuse."""

from collections import OrderedDict
from hashlib import blake2s, sha256

import numpy as np

from corellm.core.request import Request, as_int32


class KVCache:
    """Blocks are numbered from 1, since block 0 takes the writes of padding.

    A block enters the prefix cache once it is full and its tokens are committed. Its hash covers
    every token up to its end, and the request's cache key.
    """

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.prefix_caching = prefix_caching
        self._users = [0] * (num_blocks + 1)
        self._empty = list(range(num_blocks, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, unused, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._promised: dict[bytes, Request] = {}  # prompt blocks that are being computed
        self._latest: tuple[bytes, np.ndarray, list[bytes]] = b"", as_int32([]), []

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def lookup(self, request: Request) -> list[int] | None:
        """The cached blocks that a request can start from, or None if more are on their way."""
        if not self.prefix_caching:
            return []
        # The last token is always computed, for its logits, and so is each that wants logprobs.
        reusable = len(request.token_ids) - 1 if request.new.reuses_prefix else 0
        if request.scored < request.to_score:
            reusable = request.scored
        hits: list[int] = []
        for key in self._hashes(request, len(request.token_ids))[: reusable // self.block_size]:
            block = self._block_of.get(key)
            if block is None:
                return None if key in self._promised else hits
            hits.append(block)
        return hits

    def admit(self, request: Request, hits: list[int], tokens: int) -> bool:
        """Give a request `hits`, and new blocks to hold `tokens` in all, if there are enough."""
        idle_hits = list(filter(self._idle.__contains__, hits))
        if self._blocks_for(tokens) - len(hits) > self.num_free - len(idle_hits):
            return False
        for block in hits:
            self._users[block] += 1
        for block in idle_hits:
            del self._idle[block]
        request.blocks, request.num_hashed_in_cache = list(hits), len(hits)
        if self.prefix_caching:
            for key in self._hashes(request, len(request.token_ids))[len(hits) :]:
                self._promised.setdefault(key, request)
        return self.grow(request, tokens)

    def grow(self, request: Request, tokens: int) -> bool:
        """Add blocks until a request can hold `tokens`, or add none and return False."""
        needed = self._blocks_for(tokens) - len(request.blocks)
        if needed > self.num_free:
            return False
        for _ in range(needed):
            block = self._empty.pop() if self._empty else self._evict()
            self._users[block] = 1
            request.blocks.append(block)
        return True

    def publish(self, request: Request) -> None:
        """Put a request's newly completed blocks in the prefix cache."""
        if not self.prefix_caching:
            return
        hashes, full = self._hashes(request, request.computed), request.computed // self.block_size
        for index in range(request.num_hashed_in_cache, full):
            key, block = hashes[index], request.blocks[index]
            self._promised.pop(key, None)
            if key not in self._block_of:
                self._block_of[key], self._hash_of[block] = block, key
        request.num_hashed_in_cache = full

    def release(self, request: Request) -> None:
        for key in request.block_hashes[request.num_hashed_in_cache :]:
            if self._promised.get(key) is request:
                del self._promised[key]
        for block in reversed(request.blocks):  # so that a prefix outlives what follows it
            self._users[block] -= 1
            if self._users[block] == 0 and block in self._hash_of:
                self._idle[block] = None
            elif self._users[block] == 0:
                self._empty.append(block)
        request.blocks = []

    def forget(self) -> None:
        """Empty the prefix cache. Running requests keep their blocks."""
        self._empty.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._hash_of.clear()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _hashes(self, request: Request, tokens: int) -> list[bytes]:
        """The request's block hashes, computed at least as far as `tokens`."""
        hashes, size = request.block_hashes, self.block_size
        first, end = len(hashes) * size, tokens // size * size
        if first >= end:
            return hashes
        content = as_int32(request.token_ids[first:end])
        if first == 0:  # prompts that arrive together often begin alike
            key, other, known = self._latest
            common = min(len(content), len(other)) * (key == request.cache_key)
            same = np.append(content[:common] == other[:common], False).argmin()
            hashes += known[: same // size]
            self._latest = request.cache_key, content, hashes
        # The root uses another function, so that no key can imitate a block.
        parent, data = (
            hashes[-1] if hashes else blake2s(request.cache_key).digest(),
            content.tobytes(),
        )
        for at in range(4 * (len(hashes) * size - first), len(data), 4 * size):
            hashes.append(parent := sha256(parent + data[at : at + 4 * size]).digest())
        return hashes
