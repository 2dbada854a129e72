"""Which replica has which request, and which requests should move. It makes no calls."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from corellm.core.request import NewRequest, Update
from corellm.frontend.routing import Router

_PATIENCE = 0.5  # seconds in one queue, before a request may be moved to an empty one


@dataclass(eq=False)
class Entry:
    request: NewRequest
    window: int | None
    """How many of the requests that it came with may run at once, if not all."""
    replica: int = -1
    ticket: int = -1
    """Its id on that replica. Each move gives a new one, so that no stale update can pass."""
    queued_at: float | None = None
    """None until the replica has accepted it."""
    strikes: int = 0
    """How many replicas died as they were offered it. It may be what kills them."""


@dataclass
class _Book:
    """One replica's entries, by ticket."""

    waiting: dict[int, Entry] = field(default_factory=dict)
    started: dict[int, Entry] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.waiting) + len(self.started)


class Ledger:
    def __init__(self, replicas: int) -> None:
        self.books = {replica: _Book() for replica in range(replicas)}  # of those that are alive
        self.open: dict[int, Entry] = {}  # by request id
        self.router, self._tickets = Router(replicas), itertools.count()

    def assign(self, entries: Iterable[Entry], to: int | None = None) -> dict[int, list[Entry]]:
        """Give the entries that are still open to replicas, if possible all `to` one."""
        parts: dict[int, list[Entry]] = {}
        for entry in entries:
            if entry.request.id in self.open:
                self._unlist(entry)
                allowed = self.books if to not in self.books else {to: self.books[to]}
                loads = {replica: len(book) for replica, book in allowed.items()}
                entry.replica = self.router.choose(entry.request, loads)
                entry.ticket, entry.queued_at = next(self._tickets), None
                self.books[entry.replica].waiting[entry.ticket] = entry
                parts.setdefault(entry.replica, []).append(entry)
        return parts

    def accept(self, part: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
        """Note a replica's answer. Return the entries that are closed, and those it died with."""
        closed, homeless, now = [], [], time.monotonic()
        for entry in part:
            entry.queued_at = now
            if entry.request.id not in self.open:
                closed.append(entry)
            elif entry.replica not in self.books:
                homeless.append(entry)
        return closed, homeless

    def start(self, replica: int, tickets: Iterable[int]) -> None:
        book = self.books.get(replica, _Book())
        for ticket in tickets:
            if entry := book.waiting.pop(ticket, None):
                book.started[ticket] = entry

    def translate(self, replica: int, updates: Sequence[Update]) -> list[Update]:
        """Those of a replica's updates that anyone waits for, under their requests' own ids."""
        book, wanted = self.books.get(replica, _Book()), []
        for update in updates:
            if entry := book.started.get(update.id) or book.waiting.get(update.id):
                update.id = entry.request.id
                wanted.append(update)
                if update.finish_reason:
                    self.close(update.id)
        return wanted

    def close(self, request_id: int) -> Entry | None:
        if (entry := self.open.pop(request_id, None)) is not None:
            self._unlist(entry)
        return entry

    def _unlist(self, entry: Entry) -> None:
        if (book := self.books.get(entry.replica)) is not None:
            book.waiting.pop(entry.ticket, None)
            book.started.pop(entry.ticket, None)

    def bury(self, replica: int) -> tuple[list[Entry], list[Entry]]:
        """Strike out a replica. Return what it had started, now closed, and what it had queued."""
        book = self.books.pop(replica)
        for entry in book.started.values():
            del self.open[entry.request.id]
        queued = [entry for entry in book.waiting.values() if entry.queued_at is not None]
        return list(book.started.values()), queued

    def surplus(self) -> tuple[list[Entry], int] | None:
        """Take the end off a long queue while another is empty. Return it, and that replica."""
        books = self.books
        hungry = min(books, key=lambda replica: (len(books[replica].waiting), len(books[replica])))
        full = max(books.values(), key=lambda book: len(book.waiting))
        if books[hungry].waiting:
            return None
        count = min(len(full.waiting), (len(full) - len(books[hungry])) // 2)
        latest, taken = time.monotonic() - _PATIENCE, []
        for entry in itertools.islice(reversed(full.waiting.values()), max(0, count)):
            if entry.window or entry.queued_at is None or entry.queued_at > latest:
                break
            taken.append(entry)
        for entry in taken:
            del full.waiting[entry.ticket]
        return (taken[::-1], hungry) if taken else None


def ticketed(entries: Iterable[Entry]) -> list[NewRequest]:
    return [replace(entry.request, id=entry.ticket) for entry in entries]
