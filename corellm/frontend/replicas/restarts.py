"""What it takes for a new replica to stand in for one that has died."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import cloudpickle

from corellm.frontend.engines.calls import Call

FIRST_DELAY, LONGEST_DELAY = 1.0, 60.0  # seconds
_MOST_CALLS = 10_000


class Restarts:
    """The fleet's lock guards this."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        """Why no new replica could be made equal to the others any more."""
        self._calls: list[tuple[int, Call[Any], bytes]] = []  # each with its number and its key
        self._numbers = itertools.count(1)
        self._delays: dict[int, tuple[float, float]] = {}  # by place: the latest, and its end

    def note(self, call: Call[Any]) -> None:
        """Take note of a call that is about to go to every replica."""
        if call.may_change_weights:
            self.obstacle = "A call of collective_rpc or sleep may have changed the weights."
        elif call.is_replayed and not self.obstacle:
            key = _key(call)
            if self._calls and self._calls[-1][2] == key:
                self._calls.pop()
            self._calls.append((next(self._numbers), call, key))
            # A call may depend on an earlier one, so repeats are dropped only to make room.
            if len(self._calls) > _MOST_CALLS:
                self._calls = sorted({entry[2]: entry for entry in self._calls}.values())
            if len(self._calls) > _MOST_CALLS:
                self.obstacle = f"Plugins have had more than {_MOST_CALLS} different calls."

    def calls_after(self, number: int) -> list[tuple[int, Call[Any]]]:
        return [(own, call) for own, call, _ in self._calls if own > number]

    def delays(self, place: int) -> Iterator[float]:
        """Each is twice the last, until a replica in that place has lived for a while."""
        last, ended = self._delays.get(place, (0, 0))
        delay = FIRST_DELAY if time.monotonic() - ended > 10 * LONGEST_DELAY else 2 * last
        while True:
            delay = min(max(delay, FIRST_DELAY), LONGEST_DELAY)
            self._delays[place] = delay, time.monotonic() + delay
            yield delay
            delay *= 2


def _key(call: Call[Any]) -> bytes:
    try:
        return cloudpickle.dumps(call)
    except Exception:  # Then no replica gets it either, and the caller learns why from them.
        return b""
