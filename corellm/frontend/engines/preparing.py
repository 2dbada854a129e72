"""Lets the plugins prepare a batch of requests: all of them, or none."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from corellm.core.engine import EngineCore
from corellm.core.messages import NewRequest
from corellm.core.scheduling.request import Request

_THREADS = 4
# Threads would cost most requests more than they save, so a batch gets them once it proves slow.
_SLOW_SECONDS, _SLOW_IN_A_ROW = 0.002, 3
# Requests that compete for the cores could pass a plugin's time limit. So once one has taken this
# long, those that have not begun are prepared one at a time.
_LONG_SECONDS = 0.25


def prepare_all(core: EngineCore, requests: Sequence[NewRequest]) -> list[Request]:
    """If any fail, the first one's error is raised, with its `request_id`."""
    prepared: list[Request] = []
    ahead: dict[int, Future[Request]] = {}  # what threads have been given, by request id
    pool, slow = None, 0
    try:
        for at, request in enumerate(requests):
            if slow == _SLOW_IN_A_ROW and pool is None:
                pool = ThreadPoolExecutor(_THREADS, "corellm-prepare")
                ahead.update((new.id, pool.submit(core.prepare, new)) for new in requests[at:])
            if request.is_abandoned:
                raise ValueError("The request was aborted.")
            future = ahead.get(request.id)
            if pool and future and not future.done() and not wait([future], _LONG_SECONDS).done:
                pool.shutdown(cancel_futures=True)
            if future and not future.cancelled():
                prepared.append(future.result())
                del ahead[request.id]
                continue
            began = time.perf_counter()
            prepared.append(core.prepare(request))
            is_slow = _SLOW_SECONDS < time.perf_counter() - began < _LONG_SECONDS
            slow = slow + 1 if is_slow else 0
    except BaseException as error:
        error.request_id = request.id  # type: ignore[attr-defined]
        if pool:
            for new in requests:
                new.is_abandoned = True
            pool.shutdown(cancel_futures=True)
        prepared += [f.result() for f in ahead.values() if not (f.cancelled() or f.exception())]
        for each in prepared:
            core.discard(each)
        raise
    if pool:
        pool.shutdown()
    return prepared
