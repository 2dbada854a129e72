"""Compiles constraints: chooses the backend, limits the time, and keeps the results."""

import importlib
import json
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from corellm_guided import _pace
from corellm_guided._allowance import Allowance, excuse
from corellm_guided._backends import Backend, Grammar, UnsupportedError
from corellm_guided._backends.specials import with_specials
from corellm_guided._closing.shapes import Shapes
from corellm_guided._constraint import Constraint
from corellm_guided._lead_in import first_mask
from corellm_guided._native.threads import threads
from corellm_guided._options import advice
from corellm_guided._sources import is_ebnf, parse
from corellm_guided._tags.reading import Tags
from corellm_guided._vocabulary import Mask, Vocabulary, allowed

MAX_ENTRIES = 256
MAX_BYTES = 512 * 2**20
MAX_OVERDUE = 4
_POLL_SECONDS, _GRACE_SECONDS, _RETRY_SECONDS = 0.1, 1.0, 30.0
_CLASSES = {"llguidance": "LLGuidance", "xgrammar": "XGrammar", "outlines": "Outlines"}


@dataclass
class Compiled:
    constraint: Constraint
    parsed: Any
    grammar: Grammar
    record: _pace.Record
    size: int = 0
    """The bytes that it counts for in the cache."""
    is_new: bool = True

    def for_request(self) -> Grammar:
        """Remembering masks pays only if others reuse them, so the first request does without."""
        is_new, self.is_new = self.is_new, False
        return (is_new and self.grammar.plain) or self.grammar

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.grammar.enforced)

    @cached_property
    def first_mask(self) -> Mask:
        return first_mask(self.grammar)

    @cached_property
    def choices(self) -> frozenset[str]:
        return frozenset(json.loads(self.constraint.source))

    @cached_property
    def opener(self) -> bytes:
        """The text with which all its answers begin."""
        return self.grammar.backend.forced(self.grammar.backend.start(self.grammar))


@dataclass(eq=False)
class _Attempt:
    allowance: Allowance
    future: Future[Compiled] = field(default_factory=Future)
    waiters: int = 0
    dropped: threading.Event = field(default_factory=threading.Event)
    """Set once every request that waited for it was aborted. It then stops."""

    @property
    def is_stale(self) -> bool:
        """Whether the constraint should be compiled anew."""
        if self.dropped.is_set():
            return True
        if not self.future.done():
            return False
        if self.future.exception():  # A limit may have been passed because the machine was busy.
            is_old = time.monotonic() > self.allowance.deadline + _RETRY_SECONDS
            return self.allowance.was_exceeded and is_old
        return self.future.result().grammar.spoilt.is_set()


class Compiler:
    """Any thread may call it. Those that want one constraint at once share the work."""

    def __init__(
        self, vocabulary: Vocabulary, timeout: float, is_stopped: Callable[[], bool] = lambda: False
    ) -> None:
        self._vocabulary, self._timeout, self._is_stopped = vocabulary, timeout, is_stopped
        self._backends: dict[str, Backend] = {}
        self._cache: OrderedDict[Constraint, _Attempt] = OrderedDict()
        self._sizes: dict[Constraint, int] = {}  # of the entries that have finished compiling
        self._bytes = 0
        self._overdue: set[_Attempt] = set()
        self._lock = threading.Lock()
        self._loading = {name: threading.Lock() for name in _CLASSES}
        self.counts = Counter(hits=0, misses=0)

    def __len__(self) -> int:
        return len(self._cache)

    def backend(self, name: str) -> Backend:
        if name not in self._backends:
            started = time.monotonic()
            with self._loading[name]:
                if name not in self._backends:
                    module = importlib.import_module(f"corellm_guided._backends.{name}")
                    self._backends[name] = getattr(module, _CLASSES[name])(self._vocabulary)
            excuse(time.monotonic() - started)
        return self._backends[name]

    def compile(
        self, constraint: Constraint, is_abandoned: Callable[[], bool] = lambda: False
    ) -> Compiled:
        if constraint not in self._cache:  # Loading a library is not the constraint's time.
            self.backend(_candidates(constraint)[0])
        attempt = self._find_or_start(constraint)
        future, allowance = attempt.future, attempt.allowance
        while not future.done() and not wait([future], _POLL_SECONDS).done:
            if self._is_stopped():
                raise ValueError("The engine was shut down.")
            if is_abandoned():
                with self._lock:
                    attempt.waiters -= 1
                    if not attempt.waiters:
                        attempt.dropped.set()
                raise ValueError("The request was aborted.")
            # The attempt ends by itself at its deadline, unless it is inside a library's call.
            if time.monotonic() > allowance.deadline + min(self._timeout, _GRACE_SECONDS):
                with self._lock:
                    self._overdue.add(attempt)
                raise ValueError(allowance.too_slow)
        if error := future.exception():  # a new one, or the cache would keep each traceback
            raise ValueError(str(error))
        return future.result()

    def keep(self, compiled: Compiled) -> None:
        """Make it the most recently used, even if it was dropped while its request ran."""
        constraint = compiled.constraint
        with self._lock:
            if constraint in self._cache:
                self._cache.move_to_end(constraint)
                return
            allowance = self._allowance(constraint.kind, threading.Event())
            attempt = self._cache[constraint] = _Attempt(allowance)
            attempt.future.set_result(compiled)
        self._count(constraint, attempt, compiled.size)

    def _find_or_start(self, constraint: Constraint) -> _Attempt:
        with self._lock:
            if (attempt := self._cache.get(constraint)) is not None and not attempt.is_stale:
                self._cache.move_to_end(constraint)
                self.counts["hits"] += 1
                attempt.waiters += 1
                return attempt
            self._overdue = {late for late in self._overdue if not late.future.done()}
            if len(self._overdue) >= MAX_OVERDUE:
                raise ValueError(
                    f"{len(self._overdue)} earlier constraints are still compiling, past their "
                    "time limit. New ones are refused until one of them is done."
                )
            self.counts["misses"] += 1
            self._bytes -= self._sizes.pop(constraint, 0)
            dropped = threading.Event()
            allowance = self._allowance(constraint.kind, dropped)
            attempt = self._cache[constraint] = _Attempt(allowance, waiters=1, dropped=dropped)
            self._cache.move_to_end(constraint)
        threads.submit(partial(self._run, constraint, attempt))
        return attempt

    def _allowance(self, kind: str, dropped: threading.Event) -> Allowance:
        too_slow = (
            f"The {kind} constraint did not compile within {self._timeout} s. "
            f"{advice('compile_timeout')}."
        )
        task = f"Compiling the {kind} constraint"
        allowance = Allowance(
            task, float("inf"), too_slow, lambda: self._is_stopped() or dropped.is_set()
        )
        allowance.deadline = time.monotonic() + self._timeout
        return allowance

    def _run(self, constraint: Constraint, attempt: _Attempt) -> None:
        try:
            with attempt.allowance:
                compiled = self._build(constraint)
        except BaseException as error:  # a panic in Rust is no Exception
            reason = str(error)
            if not isinstance(error, ValueError):
                reason = f"The {constraint.kind} constraint failed to compile: {error!r:.300}"
            self._count(constraint, attempt, len(constraint.source))
            attempt.future.set_exception(ValueError(reason))
        else:
            compiled.size = max(compiled.grammar.size, attempt.allowance.bytes // 4)
            self._count(constraint, attempt, compiled.size)
            attempt.future.set_result(compiled)

    def _build(self, constraint: Constraint) -> Compiled:
        parsed = parse(constraint, self._vocabulary)
        reasons = []
        names = _candidates(constraint)
        if isinstance(parsed, Tags) and parsed.needs_llguidance and constraint.fallback:
            names = ["llguidance"]
        for name in names:
            try:
                grammar = self.backend(name).compile(constraint, parsed)
                if isinstance(parsed, Tags):
                    grammar = with_specials(grammar, parsed.specials)
            except UnsupportedError as error:
                reasons.append(f"The {name} backend {error}")
                continue
            record = _pace.Record(latest_seconds=grammar.slow_mask_seconds)
            if constraint.kind == "grammar":
                _refuse_empty(grammar)
                record.trial = _pace.GRAMMAR_TRIAL
            return Compiled(constraint, parsed, grammar, record)
        raise ValueError(" ".join(reasons))

    def _count(self, constraint: Constraint, attempt: _Attempt, size: int) -> None:
        """Add a finished entry's size, and drop the least recently used ones that do not fit."""
        with self._lock:
            if self._cache.get(constraint) is not attempt:  # It was dropped, and begun again.
                return
            self._bytes += size
            self._sizes[constraint] = size
            while len(self._sizes) > 1 and (
                len(self._sizes) > MAX_ENTRIES or self._bytes > MAX_BYTES
            ):
                oldest = next(key for key in self._cache if key in self._sizes)
                self._bytes -= self._sizes.pop(oldest)
                del self._cache[oldest]


def _refuse_empty(grammar: Grammar) -> None:
    backend = grammar.backend
    matcher = backend.start(grammar)
    mask = backend.next_mask(matcher)
    can_begin = any(token != backend.vocabulary.end for token in allowed(mask))
    if backend.failure(matcher) or not (can_begin or backend.is_complete(matcher)):
        raise ValueError("The grammar allows no text that this model's tokens can begin.")


def _candidates(constraint: Constraint) -> list[str]:
    if constraint.backend != "auto":
        return [constraint.backend]
    order = ["llguidance", "xgrammar"]
    if constraint.kind == "grammar" and is_ebnf(constraint.source):
        order.reverse()  # llguidance would lex it greedily, and so lose some of its texts
    return order if constraint.fallback and constraint.kind != "json" else order[:1]
