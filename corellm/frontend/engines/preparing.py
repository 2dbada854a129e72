"""Lets the plugins prepare a batch of requests: all of them, or none."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from corellm.core.engine import EngineCore
from corellm.core.messages import NewRequest
from corellm.core.scheduling.request import Request

_THREADS = 4
_SLOW_SECONDS, _SLOW_IN_A_ROW = 0.002, 3


def prepare_all(core: EngineCore, requests: Sequence[NewRequest]) -> list[Request]:
    """If any fail, the first one's error is raised, with its `request_id`."""
    prepared: list[Request] = []
    try:
        prepared.extend(_in_order(core, requests))
    except BaseException as error:
        error.request_id = requests[len(prepared)].id  # type: ignore[attr-defined]
        for request in prepared:
            core.discard(request)
        raise
    return prepared


def _prepare(core: EngineCore, request: NewRequest) -> Request:
    if request.is_abandoned:
        raise ValueError("The request was aborted.")
    return core.prepare(request)


def _in_order(core: EngineCore, requests: Sequence[NewRequest]) -> Iterator[Request]:
    """Threads would cost most requests more than they save, so only slow batches get them."""
    slow = 0
    for at, request in enumerate(requests):
        if slow == _SLOW_IN_A_ROW:
            yield from _on_threads(core, requests[at:])
            return
        began = time.perf_counter()
        yield _prepare(core, request)
        slow = slow + 1 if time.perf_counter() - began > _SLOW_SECONDS else 0


def _on_threads(core: EngineCore, requests: Sequence[NewRequest]) -> Iterator[Request]:
    pool = ThreadPoolExecutor(_THREADS, "corellm-prepare")
    futures, taken = [pool.submit(_prepare, core, request) for request in requests], 0
    try:
        for future in futures:
            yield future.result()
            taken += 1
    finally:
        for request in requests[taken:]:
            request.is_abandoned = True
        pool.shutdown(cancel_futures=True)
        for future in futures[taken:]:
            if not future.cancelled() and future.exception() is None:
                core.discard(future.result())
