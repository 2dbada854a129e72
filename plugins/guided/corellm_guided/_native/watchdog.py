"""Runs a library's calls on another thread, so that the caller can walk away from a late one.

The late call cannot be interrupted. It runs to its end, and its result is dropped.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic, thread_time
from typing import Any, Self

from corellm_guided._native.threads import threads


class Watch:
    """Inside its `with` block, `run_each` gives each of this thread's calls `seconds`."""

    def __init__(self, seconds: float, too_slow: str) -> None:
        self.seconds, self.too_slow = seconds, too_slow
        self.used = 0.0
        """The processor time that other threads have spent on this one's calls."""

    def __enter__(self) -> Self:
        self._outer, _local.watch = _local.watch, self
        return self

    def __exit__(self, *_: object) -> None:
        _local.watch = self._outer


class Call:
    """`function` is given to `run_each`, which then sets `result` or `failure`."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.result: Any = None
        self.failure = ""
        self.started, self.is_running = float("inf"), False


def run_each(calls: Sequence[Call]) -> None:
    """Run the calls in order. One that is late gets a `failure`, and the rest go on without it."""
    if (watch := _local.watch) is None:
        for call in calls:
            call.result = call.function()
        return
    waiting = deque(calls)
    while waiting:
        run = _Run(waiting)
        threads.submit(run.work)
        waiting = run.wait(watch)


class _Run:
    """Calls that one thread makes, until they are done or one is late."""

    def __init__(self, calls: deque[Call]) -> None:
        self._calls, self._current = calls, calls[0]
        self._lock, self._done = threading.Lock(), threading.Lock()
        self._done.acquire()
        self._error: BaseException | None = None
        self._used = 0.0

    def work(self) -> None:
        started = thread_time()
        try:
            while call := self._next():
                try:
                    call.result = call.function()
                finally:
                    call.is_running = False
        except BaseException as error:
            self._error = error
        self._used = thread_time() - started
        self._done.release()

    def _next(self) -> Call | None:
        with self._lock:
            if not self._calls:
                return None
            call = self._current = self._calls.popleft()
            call.started, call.is_running = monotonic(), True
            return call

    def wait(self, watch: Watch) -> deque[Call]:
        """Return the calls that were not made, since one before them is late."""
        patience = watch.seconds
        while not self._done.acquire(timeout=patience):
            with self._lock:
                call = self._current
                patience = min(call.started + watch.seconds - monotonic(), watch.seconds)
                if patience <= 0 and call.is_running:
                    call.failure = watch.too_slow
                    rest, self._calls = self._calls, deque()
                    return rest
            patience = max(patience, 0.001)
        watch.used += self._used
        if self._error is not None:
            raise self._error
        return deque()


class _Local(threading.local):
    watch: Watch | None = None


_local = _Local()
