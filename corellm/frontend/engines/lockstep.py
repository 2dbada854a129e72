"""The engines of an `LLM` in a program that a launcher, such as torchrun, runs once for each rank.

Rank 0 does the work of each call to the LLM, and sends the outcome to the other ranks. There, the
same call waits for that outcome and returns it.
"""

import gc
import hashlib
import queue
import re
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from corellm.cluster import external
from corellm.config import EngineArgs
from corellm.core.execution import waits
from corellm.core.messages import NewRequest, Update
from corellm.core.ranks import follower
from corellm.core.ranks.processes import hang_up, portable
from corellm.errors import EngineDeadError
from corellm.frontend.engines.base import Checkers, Engine, T, run_into
from corellm.frontend.engines.calls import Call, GetMetrics
from corellm.frontend.engines.in_process import InProcessEngine
from corellm.frontend.setup import ModelSetup

_NOT_HERE = "Only rank 0 runs requests. The other ranks get their results through `once`."


def _digest(subject: object) -> bytes:
    """An object that prints as its address, such as a function, counts by its name alone."""
    return hashlib.sha256(re.sub(r" at 0x\w+", "", ascii(subject)).encode()).digest()


class LeaderEngine(InProcessEngine):
    def __init__(self, setup: ModelSetup) -> None:
        super().__init__(setup)
        self.once("start", lambda: self.limits)

    def once(self, subject: object, work: Callable[[], T]) -> T:
        try:
            outcome = work()
            self._executor.send((_digest(subject), outcome))
        except BaseException as error:
            with suppress(OSError):
                self._executor.send((_digest(subject), portable(error, RuntimeError)))
            raise
        return outcome


class FollowerEngine(Engine):
    """Runs its part of the model on a thread, for as long as rank 0 has the engine open."""

    def __init__(self, args: EngineArgs) -> None:
        self._outcomes: queue.SimpleQueue[tuple[bytes | None, Any]] = queue.SimpleQueue()
        self._is_open = True
        self._connection, placement = external.join(args)

        def keep(outcome: tuple[bytes, Any]) -> None:
            if self._is_open:
                self._outcomes.put(outcome)

        def serve() -> None:
            with self._connection:
                failure = follower.serve(self._connection, placement, keep)
            self._outcomes.put((None, failure or EngineDeadError("Rank 0 has closed the engine.")))
            gc.collect()
            waits.empty_cache()

        self._thread = threading.Thread(target=serve, name="corellm-rank", daemon=True)
        self._thread.start()
        self.limits = self.once("start", None)

    def once(self, subject: object, work: object) -> Any:
        digest, outcome = self._outcomes.get()
        if digest is None:
            self._outcomes.put((digest, outcome))  # The engine is gone, so later calls fail too.
        elif digest != _digest(subject):
            raise ValueError(
                "This call is not the one that rank 0 made. With external_launcher, every rank "
                "must make the same calls, with the same prompts and settings."
            )
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def call(self, call: Call[T]) -> Future[Any]:
        """The metrics and the prefix cache are rank 0's, so there is nothing to do here."""
        return run_into(Future(), lambda: [] if isinstance(call, GetMetrics) else None)

    def submit(
        self, requests: Sequence[NewRequest], at_once: int | None = None
    ) -> Future[Checkers]:
        raise RuntimeError(_NOT_HERE)

    def poll(self) -> list[Update]:
        raise RuntimeError(_NOT_HERE)

    def abort(self, ids: Iterable[int]) -> None:
        raise RuntimeError(_NOT_HERE)

    def close(self) -> None:
        """Wait for rank 0 to close too, since it may have more work, unless this program failed."""
        self._is_open = False
        if has_failed := bool(sys.exception() or getattr(sys, "last_value", None)):
            hang_up(self._connection)
        self._thread.join(10 if has_failed else None)
