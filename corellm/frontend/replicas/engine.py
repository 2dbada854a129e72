"""Shares requests out among replicas, and moves them when one is idle or dies."""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from corellm.config import EngineArgs
from corellm.core.messages import NewRequest, Update
from corellm.errors import EngineDeadError
from corellm.frontend.engines.base import Checkers, Engine, T, run_into
from corellm.frontend.engines.calls import Call
from corellm.frontend.replicas.fleet import Fleet
from corellm.frontend.replicas.ledger import Entry, Ledger

logger = logging.getLogger("corellm")


class ReplicaDeath(str):
    """A request's error that is no fault of its own, so that it may be sent again."""


def _lost(entries: Iterable[Entry], replica: int, death: Exception) -> list[Update]:
    reason = ReplicaDeath(f"Replica {replica} died. {death}")
    return [Update(entry.request.id, [], "error", reason) for entry in entries]


def _in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """On a thread of its own, since a thread pool takes no work once the main thread has ended."""
    future = Future[T]()
    threading.Thread(
        None, run_into, "corellm-replicas", (future, work, *arguments), daemon=True
    ).start()
    return future


class ReplicatedEngine(Engine):
    """The lock guards the ledger. To avoid a deadlock, nothing is sent to a replica while it is
    held, or from the thread that polls a replica."""

    def __init__(self, args: EngineArgs) -> None:
        """Start the replicas, which load while the caller does. Then call `wait_until_ready`."""
        self._caches, self._ledger = args.enable_prefix_caching, Ledger(args.data_parallel_size)
        self._updates: queue.SimpleQueue[list[Update]] = queue.SimpleQueue()
        self._fleet = Fleet(args, self._ledger, self._updated, self._died)
        self._lock, self._place = self._fleet.lock, self._ledger.place
        self.restart_from = self._fleet.restart_from

    def wait_until_ready(self) -> None:
        limits = self._fleet.wait_until_ready()
        tokens, slots = (
            min(x.max_cached_tokens for x in limits),
            sum(x.max_num_seqs for x in limits),
        )
        self.limits = replace(limits[0], max_cached_tokens=tokens, max_num_seqs=slots)
        self._ledger.router.cache_tokens = tokens * self._caches

    def submit(
        self, requests: Sequence[NewRequest], at_once: int | None = None
    ) -> Future[Checkers]:
        at_once = at_once if at_once and len(requests) > at_once else None
        entries = {request.id: Entry(request, at_once) for request in requests}
        with self._lock:  # Listed at once, so that an abort which comes first still finds them.
            self._ledger.open |= entries
        return _in_background(self._submit, list(entries.values()))

    def abort(self, ids: Iterable[int]) -> None:
        with self._lock:
            closed = [entry for i in ids if (entry := self._ledger.close(i)) is not None]
        self._recall(closed)

    def poll(self) -> list[Update]:
        """Some of the updates may be for requests that were aborted since."""
        with suppress(queue.Empty):
            return self._updates.get(timeout=0.1)
        self._fleet.check()
        return []

    def call(self, call: Call[T]) -> Future[T]:
        return _in_background(self._call, call)

    def close(self) -> None:
        self._fleet.close()

    def _recall(self, entries: Iterable[Entry]) -> None:
        """Abort each entry on the replica that has it, if any has."""
        tickets = defaultdict(list)
        for entry in entries:
            tickets[entry.replica].append(entry.ticket)
        for number, own in tickets.items():
            if replica := self._fleet.replicas.get(number):
                replica.abort(own)

    def _submit(self, entries: list[Entry]) -> Checkers:
        """Queue all or none. Those whose replica dies before it answers go to another."""
        checkers: Checkers = {entry.request.id: [] for entry in entries}
        try:
            while entries:
                entries, refusals = self._offer(entries, None, checkers)
                if refusals:
                    raise min((error for error, _ in refusals), key=lambda error: error.request_id)
        except Exception:
            self.abort(checkers)
            raise
        return checkers

    def _move(self, entries: list[Entry], to: int | None = None) -> None:
        """Queue accepted requests anew. One that is refused now fails alone."""
        self._recall(entries)
        with suppress(EngineDeadError):  # `poll` tells everyone of that.
            while entries:
                entries, refusals = self._offer(entries, to, {})
                for error, part in refusals:
                    self.abort([error.request_id])
                    self._updates.put([Update(error.request_id, [], "error", str(error))])
                    entries += part

    def _offer(
        self, entries: list[Entry], to: int | None, checkers: Checkers
    ) -> tuple[list[Entry], list[tuple[Any, list[Entry]]]]:
        """Share out `entries`, and fill in `checkers` for those that are accepted.

        Return those whose replica died meanwhile, and each refused part with its error.
        """
        with self._lock:
            self._fleet.wait_for_a_replica()
            parts, replicas = self._ledger.assign(entries, to), dict(self._fleet.replicas)
        calls = {}
        for replica, part in parts.items():
            at_once = max(entry.at_once or 0 for entry in part)
            share = -(-at_once // len(parts)) if all(entry.at_once for entry in part) else None
            calls[replica] = replicas[replica].submit([e.ticketed() for e in part], share)
        orphans, refusals = [], []
        for replica, part in parts.items():
            ids = {entry.ticket: entry.request.id for entry in part}
            error: Any = calls[replica].exception()
            if error is None:
                checkers |= {ids[t]: names for t, names in calls[replica].result().items()}
            elif isinstance(error, EngineDeadError):
                self._died(replica, error)
            else:
                error.request_id = ids.get(getattr(error, "request_id", -1), part[0].request.id)
                refusals.append((error, part))
                continue
            with self._lock:
                closed, stranded = self._ledger.accept(part)
            self._recall(closed)  # They were aborted before the replica had them.
            for entry in stranded if error is not None else ():
                entry.deaths.add(replica)
            if suspects := [entry for entry in stranded if len(entry.deaths) > 1]:
                self.abort([entry.request.id for entry in suspects])
                self._updates.put(_lost(suspects, self._place(replica), error))
            orphans += stranded
        return orphans, refusals

    def _updated(self, replica: int, updates: list[Update]) -> None:
        with self._lock:
            self._updates.put(self._ledger.translate(replica, updates))
            if self._fleet.death is None and (surplus := self._ledger.surplus()):
                _in_background(self._move, *surplus)

    def _died(self, replica: int, death: EngineDeadError) -> None:
        ledger, place = self._ledger, self._place(replica)
        with self._lock:
            if replica not in ledger.queues or self._fleet.death is not None:
                return
            obstacle = self._fleet.restarts.obstacle
            if obstacle and len(ledger.queues) == 1:
                return self._fleet.stop(death)
            started, queued = ledger.remove_replica(replica)
            again = [entry for entry in started if entry.request.id in ledger.open]
            lost = [entry for entry in started if entry.request.id not in ledger.open]
            self._updates.put(_lost(lost, place, death))
            self._updates.put([Update(entry.request.id, [], starts_over=True) for entry in again])
            # Any that the replica has yet to accept are moved by the thread that offered them.
            moving = [entry for entry in again + queued if entry.queued_at is not None]
            _in_background(self._move, moving)
        logger.error("Replica %d died, and %d requests move. %s", place, len(moving), death)
        _in_background(self._fleet.restart, replica)

    def _call(self, call: Call[T]) -> T:
        """Ask the replicas that are alive. If all that were asked die meanwhile, ask again."""
        while True:
            with self._lock:
                if call.needs_a_replica:
                    self._fleet.wait_for_a_replica()
                self._fleet.check()
                self._fleet.restarts.note(call)
                loads, replicas = self._ledger.loads(), dict(self._fleet.replicas)
            asked = [min(loads, key=loads.__getitem__)] if call.any_replica else list(loads)
            futures = {
                number: replicas[number].call(call) for number in sorted(asked, key=self._place)
            }
            done, late = wait(futures.values(), call.patience)
            results, errors = {}, list[BaseException]()
            for replica, future in futures.items():
                if future not in done:
                    continue
                if isinstance(error := future.exception(), EngineDeadError):
                    self._died(replica, error)
                    if call.needs_every_answer:
                        errors.append(
                            RuntimeError(
                                f"Replica {self._place(replica)} died in the call. {error}"
                            )
                        )
                elif error is not None:
                    errors.append(error)
                else:
                    results[self._place(replica)] = future.result()
            if results or errors or late or not asked:
                return call.merge(results, errors)
