"""Runs jobs beside a busy loop, on as few threads as will do."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

# The line is too slow if fewer than this many jobs leave it in this many seconds.
_FEWEST_JOBS, _SECONDS = 4, 0.02


class JobLine(Executor):
    """One thread takes the jobs in turn. If that proves slow, each that waits gets its own thread.

    Most jobs are short and need the interpreter's lock. With a thread for each job of a burst, the
    step loop or the event loop would wait behind all of those threads whenever it lets the lock go.
    """

    def __init__(self, most_threads: int | None, name: str) -> None:
        self._threads = ThreadPoolExecutor(most_threads, name)
        self._lock, self._waiting = threading.Lock(), deque[Callable[[], None]]()
        self._worker: object | None = None  # It stands for the thread that takes the next job.
        self._taken, self._is_watched = 0, False

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future = Future[T]()
        with self._lock:
            if self._worker is None:
                self._threads.submit(self._work, worker := object())
                self._worker = worker
            elif not self._is_watched:
                self._threads.submit(self._watch)
                self._is_watched = True
            self._waiting.append(partial(_run, future, partial(work, *arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Every job that was submitted still runs."""
        with self._lock:
            self._spread()
        self._threads.shutdown(wait)

    def _work(self, worker: object) -> None:
        while True:
            with self._lock:
                if self._worker is not worker:
                    return
                if not self._waiting:
                    self._worker = None
                    return
                job, self._taken = self._waiting.popleft(), self._taken + 1
            job()

    def _watch(self) -> None:
        while True:
            before = self._taken
            time.sleep(_SECONDS)
            with self._lock:
                if self._waiting and self._taken - before < _FEWEST_JOBS:
                    self._spread()
                if not self._waiting:
                    self._is_watched = False
                    return

    def _spread(self) -> None:
        while self._waiting:
            self._threads.submit(self._waiting[0])
            self._waiting.popleft()
        self._worker = None


def _run(future: Future[T], work: Callable[[], T]) -> None:
    """Unlike `run_into`, this catches SystemExit too, which would end the line's only worker."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
