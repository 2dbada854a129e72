"""Data parallelism: several RemoteLoops, behind the interface of one."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from corellm.config import EngineArgs
from corellm.core.request import Update
from corellm.core.settings import choose_device
from corellm.errors import EngineDeadError
from corellm.frontend.intake import EngineFacts
from corellm.frontend.ledger import Entry, Ledger, ticketed
from corellm.frontend.remote import RemoteLoop
from corellm.metrics import Gauge, Metric

logger = logging.getLogger("corellm")

_METRICS_PATIENCE = 5  # seconds


class ReplicaDeath(str):
    """A request's error that is no fault of its own, so that it may be sent again."""


def _lost(entries: Iterable[Entry], replica: int, death: Exception) -> list[Update]:
    reason = ReplicaDeath(f"Replica {replica} died. {death}")
    return [Update(entry.request.id, [], "error", reason) for entry in entries]


def _in_background(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """On a thread of its own: a pool takes no work once the main thread has ended."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="corellm-replicas", daemon=True).start()
    return future


class Replicas:
    """The lock guards the ledger. Nothing is sent under it, nor by a replica's reading thread."""

    facts: EngineFacts

    def __init__(
        self,
        args: EngineArgs,
        on_updates: Callable[[list[Update]], None],
        on_death: Callable[[EngineDeadError], None],
    ) -> None:
        self._on_updates, self._on_death = on_updates, on_death
        count, ranks = args.data_parallel_size, args.tensor_parallel_size
        asked_by = f"data_parallel_size={count} with tensor_parallel_size={ranks}"
        first = choose_device(args.device, count * ranks, asked_by)
        threads = max(1, torch.get_num_threads() // count)
        self._caches, self._ledger = args.enable_prefix_caching, Ledger(count)
        self._lock = threading.Lock()
        self._death: EngineDeadError | None = None
        self._stopping = False
        self._loops: list[RemoteLoop] = []
        for i in range(count):
            device = f"cuda:{first.index + i * ranks}" if first.type == "cuda" else "cpu"
            own = EngineArgs(**vars(args) | {"device": device, "data_parallel_size": 1})
            events = partial(self._updated, i), partial(self._died, i), partial(self._started, i)
            self._loops.append(RemoteLoop(own, *events, threads))

    def wait_until_ready(self) -> None:
        for loop in self._loops:
            loop.wait_until_ready()
        pool = min(loop.facts.pool_tokens for loop in self._loops)
        slots = sum(loop.facts.max_num_seqs for loop in self._loops)
        self.facts = replace(self._loops[0].facts, pool_tokens=pool, max_num_seqs=slots)
        with self._lock:
            self._ledger.router.cache_tokens = pool * self._caches

    def call(self, name: str, *arguments: Any) -> Future[Any]:
        with self._lock:
            self._check()
            if name == "metrics":
                return _in_background(self._metrics)
            if name != "submit":
                ask = self._ask_one if name == "check" else self._ask_all
                return _in_background(ask, name, *arguments)
            requests, window = arguments
            window = window if window and len(requests) > window else None
            entries = {request.id: Entry(request, window) for request in requests}
            self._ledger.open |= entries
            return _in_background(self._submit, list(entries.values()))

    def abort(self, ids: Iterable[int]) -> None:
        with self._lock:
            closed = [entry for i in ids if (entry := self._ledger.close(i)) is not None]
        self._recall(closed)

    def stop(self) -> None:
        self._stopping = True
        for loop in self._loops:
            loop.stop()

    def _check(self) -> None:
        if self._death is not None:
            raise EngineDeadError(str(self._death))

    def _recall(self, entries: Iterable[Entry]) -> None:
        tickets = defaultdict(list)
        for entry in entries:
            tickets[entry.replica].append(entry.ticket)
        for replica in tickets.keys() - {-1}:
            self._loops[replica].abort(tickets[replica])

    def _ask(self, replica: int, name: str, *arguments: Any) -> Future[Any]:
        """As RemoteLoop.call, but a dead replica fails only the future."""
        try:
            return self._loops[replica].call(name, *arguments)
        except Exception as error:
            failed = Future[Any]()
            failed.set_exception(error)
            return failed

    def _submit(self, entries: list[Entry]) -> dict[int, list[str]]:
        """Queue all or none. Return who checks each one's result."""
        checkers: dict[int, list[str]] = {entry.request.id: [] for entry in entries}
        try:
            while entries:
                entries, refusals = self._offer(entries, None, checkers)
                if refusals:
                    raise min((error for error, _ in refusals), key=lambda error: error.sequence)
        except Exception:
            self.abort(checkers)
            raise
        return checkers

    def _move(self, entries: list[Entry], to: int | None = None) -> None:
        """Queue accepted requests anew. One that is refused now fails alone."""
        self._recall(entries)
        with suppress(EngineDeadError):  # everyone has been told
            while entries:
                entries, refusals = self._offer(entries, to, {})
                for error, part in refusals:
                    self.abort([error.sequence])
                    self._on_updates([Update(error.sequence, [], "error", str(error))])
                    entries += part

    def _offer(
        self, entries: list[Entry], to: int | None, checkers: dict[int, list[str]]
    ) -> tuple[list[Entry], list[tuple[Any, list[Entry]]]]:
        """Share out `entries`, and fill in `checkers` for those that are accepted.

        Return those whose replica died meanwhile, and each refused part with its error.
        """
        with self._lock:
            self._check()
            parts = self._ledger.assign(entries, to)
        calls = {}
        for replica, part in parts.items():
            window = max(entry.window or 0 for entry in part)
            share = -(-window // len(parts)) if all(entry.window for entry in part) else None
            calls[replica] = self._ask(replica, "submit", ticketed(part), share)
        orphans, refusals = [], []
        for replica, part in parts.items():
            ids = {entry.ticket: entry.request.id for entry in part}
            error: Any = calls[replica].exception()
            if error is None:
                checkers |= {ids[t]: names for t, names in calls[replica].result().items()}
            elif isinstance(error, EngineDeadError):
                self._died(replica, error)
            else:
                error.sequence = ids.get(getattr(error, "sequence", -1), part[0].request.id)
                refusals.append((error, part))
                continue
            with self._lock:
                closed, homeless = self._ledger.accept(part)
            self._recall(closed)  # an abort may have overtaken them
            for entry in homeless:
                entry.strikes += error is not None
            if suspects := [entry for entry in homeless if entry.strikes > 1]:
                self.abort([entry.request.id for entry in suspects])
                self._on_updates(_lost(suspects, replica, error))
            orphans += homeless
        return orphans, refusals

    def _started(self, replica: int, tickets: list[int]) -> None:
        with self._lock:
            self._ledger.start(replica, tickets)

    def _updated(self, replica: int, updates: list[Update]) -> None:
        with self._lock:
            updates = self._ledger.translate(replica, updates)
            if not self._stopping and self._death is None and (surplus := self._ledger.surplus()):
                _in_background(self._move, *surplus)
        self._on_updates(updates)

    def _died(self, replica: int, death: EngineDeadError) -> None:
        with self._lock:
            if replica not in self._ledger.books or self._death is not None:
                return
            if self._stopping or len(self._ledger.books) == 1:
                self._death = death
            else:
                started, queued = self._ledger.bury(replica)
                _in_background(self._move, queued)
        if self._death is death:
            self._on_death(death)
            return
        logger.error("Replica %d died, and %d requests move. %s", replica, len(queued), death)
        self._on_updates(_lost(started, replica, death))

    def _ask_each(self, name: str, *arguments: Any, only_one: bool = False) -> list[Future[Any]]:
        """The finished calls of the replicas that are alive."""
        calls: dict[int, Future[Any]] = {}
        while not calls:
            with self._lock:
                self._check()
                books = self._ledger.books
                asked = [min(books, key=lambda r: len(books[r]))] if only_one else list(books)
            calls = {replica: self._ask(replica, name, *arguments) for replica in asked}
            for replica in asked:
                if isinstance(error := calls[replica].exception(), EngineDeadError):
                    self._died(replica, error)
                    del calls[replica]
        return list(calls.values())

    def _ask_one(self, name: str, *arguments: Any) -> Any:
        return self._ask_each(name, *arguments, only_one=True)[0].result()

    def _ask_all(self, name: str, *arguments: Any) -> Any:
        """One True wins, even over an error, and sets are united. Otherwise the first counts."""
        calls = self._ask_each(name, *arguments)
        if any(call.exception() is None and call.result() is True for call in calls):
            return True
        answers = [call.result() for call in calls]
        return set().union(*answers) if all(isinstance(a, set) for a in answers) else answers[0]

    def _metrics(self) -> list[Metric]:
        """Of those that answer in time, so that a frozen replica shows."""
        with self._lock:
            alive = list(self._ledger.books)
        calls = {replica: self._ask(replica, "metrics") for replica in alive}
        wait(calls.values(), _METRICS_PATIENCE)
        answers = {r: c.result() for r, c in calls.items() if c.done() and not c.exception()}
        found: list[Metric] = [Gauge("corellm:replicas_alive", len(answers))]
        for replica, metrics in answers.items():
            found += [replace(m, labels=m.labels | {"engine": str(replica)}) for m in metrics]
        return found
