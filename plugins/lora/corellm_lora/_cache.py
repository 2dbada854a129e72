"""Decides which adapters are in host memory, and which of those are on the device.

It reads no file and starts no thread, and its caller holds one lock around every call.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corellm_lora._files import Stamp


@dataclass(eq=False)
class Version:
    """What an adapter's folder held at one time. It lasts while it is in memory or claimed."""

    key: str
    folder: Path
    digest: bytes
    stamp: Stamp
    weights: Sequence[Any] = ()
    """The pieces in which it goes to the device. There are none while it is only on disk."""
    reading: bool = False
    error: str | None = None
    """Why it could not be read again."""
    slot: int | None = None
    sent: int = 0
    """How many of its pieces the slot has."""
    sent_at: int = 0
    used: int = 0
    """When a request last ran with it or asked for it."""
    claims: int = 0
    begun: int = 0
    """Claims that have run. They may be preempted, and must not then depend on the disk."""
    running: int = 0

    @property
    def arriving(self) -> bool:
        """Whether requests wait for the rest of it to reach its slot."""
        return self.claims > 0 and self.sent < len(self.weights)


class Cache:
    def __init__(self, device_slots: int, host_slots: int) -> None:
        self.slots: list[Version | None] = [None] * device_slots
        self.on_host: set[Version] = set()  # with those that are being read
        self.current: dict[str, Version] = {}  # by path
        self.ids: dict[int, str] = {}
        self.pins: set[int] = set()
        self.totals: Counter[str] = Counter()
        self._host_slots, self._clock = host_slots, itertools.count(1)

    def touch(self, version: Version) -> int:
        version.used = next(self._clock)
        return version.used

    def pinned(self) -> set[Version]:
        return {self.current[self.ids[number]] for number in self.pins}

    def publish(self, version: Version) -> None:
        """Make it the one that new requests get. Those under way keep theirs."""
        old, self.current[version.key] = self.current.get(version.key), version
        if old is not None:
            self.tidy(old)

    def remove(self, number: int) -> bool:
        self.pins.discard(number)
        key = self.ids.pop(number, None)
        if key is not None and key not in self.ids.values():
            self.tidy(self.current.pop(key))
        return key is not None

    def make_room(self, unasked_since: int = 0) -> bool:
        """Free a place on the host, and say whether there is one.

        An adapter that requests wait for goes last, and only if none of them has asked for it
        since `unasked_since`. Then they are all behind the one that asks now, which must not wait
        for them in turn.
        """
        return self._shrink_to(self._host_slots - 1, unasked_since)

    def _shrink_to(self, size: int, unasked_since: int = 0) -> bool:
        # A replaced version cannot be read again, so it stays for its requests, over the limit.
        counted = [v for v in self.on_host if self.current.get(v.key) is v]
        excess = len(counted) - size
        if excess <= 0:
            return True
        pinned = self.pinned()
        spare = [
            version
            for version in counted
            if not (version.begun or version.reading or version in pinned)
            and (not version.claims or version.used < unasked_since)
        ]
        spare.sort(key=lambda version: (version.claims > 0, version.used))
        for version in spare[:excess]:
            self._unload(version)
        return len(spare) >= excess

    def keep(self, version: Version, weights: Sequence[Any]) -> None:
        version.weights, version.error = weights, None
        self.on_host.add(version)

    def has_free_slot(self, unasked_since: int) -> bool:
        """An adapter that is half sent gives way on the same terms as in `make_room`."""
        pinned = self.pinned()
        return any(
            v is None or not (v.running or v in pinned or (v.arriving and v.used > unasked_since))
            for v in self.slots
        )

    def place(self, version: Version) -> None:
        """Give it an empty slot, or else the one that has been idle for longest."""
        pinned = self.pinned()
        costs = [
            () if v is None else (v.running, v in pinned, v.arriving, v.used) for v in self.slots
        ]
        slot = costs.index(min(costs))
        if (old := self.slots[slot]) is not None:
            old.slot = None
        self.slots[slot], version.slot, version.sent = version, slot, 0
        self.totals["device_loads"] += 1

    def tidy(self, version: Version) -> None:
        """Let go of a version that has lost its last use, and of any that are over the limit."""
        if version.claims:
            return
        if not version.weights or self.current.get(version.key) is not version:
            self._unload(version)
        self._shrink_to(self._host_slots)

    def _unload(self, version: Version) -> None:
        if version.slot is not None:
            self.slots[version.slot] = None
        version.weights, version.slot = (), None
        self.on_host.discard(version)
        if not version.claims and self.current.get(version.key) is version:
            del self.current[version.key]
            self.ids = {number: key for number, key in self.ids.items() if key != version.key}
            self.pins &= self.ids.keys()
