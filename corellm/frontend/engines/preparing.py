"""Lets the plugins prepare a batch of requests: all of them, or none."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from corellm.core.engine import EngineCore
from corellm.core.messages import NewRequest
from corellm.core.scheduling.request import Request

_THREADS = 4
# Threads would cost most requests more than they save, so a batch gets them once it proves slow.
_SLOW_SECONDS, _SLOW_IN_A_ROW = 0.002, 3
# Requests that compete for the cores could pass a plugin's time limit, so long ones run alone.
_LONG_SECONDS = 0.25


def prepare_all(core: EngineCore, requests: Sequence[NewRequest]) -> list[Request]:
    """If any fail, the first one's error is raised, with its `request_id`."""
    prepared: dict[int, Request] = {}
    slow, has_tried = 0, False
    try:
        for at, request in enumerate(requests):
            if slow == _SLOW_IN_A_ROW and not has_tried:
                has_tried = True
                _try_on_threads(core, requests[at:], prepared)
            if request.is_abandoned:
                raise ValueError("The request was aborted.")
            if request.id not in prepared:
                began = time.perf_counter()
                prepared[request.id] = core.prepare(request)
                is_slow = _SLOW_SECONDS < time.perf_counter() - began < _LONG_SECONDS
                slow = slow + 1 if is_slow else 0
    except BaseException as error:
        error.request_id = request.id  # type: ignore[attr-defined]
        for each in prepared.values():
            core.discard(each)
        raise
    return [prepared[request.id] for request in requests]


def _try_on_threads(
    core: EngineCore, requests: Sequence[NewRequest], prepared: dict[int, Request]
) -> None:
    """Add to `prepared` until a request fails or takes long. The caller does what is left."""
    pool = ThreadPoolExecutor(_THREADS, "corellm-prepare")
    copies = [replace(request) for request in requests]  # These can be abandoned and tried again.
    futures: list[Future[Request]] = []
    try:
        with suppress(Exception):
            futures.extend(pool.submit(core.prepare, copy) for copy in copies)
            for request, future in zip(requests, futures, strict=True):
                if future.exception(_LONG_SECONDS) or request.is_abandoned:
                    break
    finally:
        for copy in copies:
            copy.is_abandoned = True
        pool.shutdown(cancel_futures=True)
        for copy, future in zip(copies, futures, strict=False):
            if not future.cancelled() and future.exception() is None:
                copy.is_abandoned, prepared[copy.id] = False, future.result()
