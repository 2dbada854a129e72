"""Runs requests for asyncio programs, and streams the engine's updates to their event loops."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from itertools import takewhile
from typing import Any

from corellm.config import EngineArgs
from corellm.core.messages import NewRequest, Update
from corellm.errors import EngineDeadError
from corellm.frontend.engines.base import Checkers, Poller, T
from corellm.frontend.engines.calls import AbandonCheck, Call, CheckOutput
from corellm.frontend.frontend import Frontend
from corellm.frontend.results import Result
from corellm.frontend.starting import start_for_threads
from corellm.sampling_params import RequestOutputKind


class Generation:
    """Some prompts that run together. It belongs to the event loop that made it.

    `start` it, iterate over it for (prompt's index, output), and always `close` it.
    """

    def __init__(self, streams: "Streams") -> None:
        self._streams, self.loop = streams, asyncio.get_running_loop()
        self.results: list[Result] = []
        self.changed = asyncio.Event()
        self.news: dict[int, None] = {}  # the prompts with updates that nobody has read
        self.trace_headers: Mapping[str, str] = {}
        self._checkers: dict[int, list[str]] = {}
        self._open = 0
        self._aborted = False

    async def start(
        self,
        request_id: str,
        prompts: Iterable[Any],
        params: Any,
        keywords: Mapping[str, Any],
        at_once: int | None = None,
        threads: Executor | None = None,
        admit: Callable[[list[Result]], None] = lambda results: None,
        count: int | None = None,
    ) -> None:
        """Raise if any prompt is bad, or `admit` raises. Otherwise run them, `at_once` at most.

        Given their `count`, `prompts` may be a generator, which then runs on another thread.
        """
        streams, frontend = self._streams, self._streams.frontend
        streams.check()
        if count is None:
            count = len(prompts := list(prompts))
        seeds = [frontend.inputs.next_seed() for _ in range(count)]
        results, requests = list[Result](), list[NewRequest]()
        submitted, is_wanted = list[Future[Checkers]](), True

        def open_and_submit() -> Iterator[None]:
            """This is one job for a thread, since in a burst each job waits for many others.

            If the request is cancelled, it stops at its next `yield`.
            """
            read = []
            for prompt in prompts:
                read.append(prompt)
                yield
            open_prompt = frontend.opener(params, keywords)
            routes: dict[int, tuple[Generation, int, Result]] = {}
            for index, (prompt, seed) in enumerate(zip(read, seeds, strict=True)):
                try:
                    result, own = open_prompt(request_id, prompt, seed)
                except ValueError as error:
                    if count == 1:
                        raise
                    raise ValueError(f"Input {index}: {error}") from None
                result.trace_headers = self.trace_headers
                results.append(result)
                requests.extend(own)
                routes |= dict.fromkeys([request.id for request in own], (self, index, result))
                yield
            admit(results)
            streams.routes.update(routes)
            try:
                streams.check()
                submitted.append(streams.engine.submit(requests, at_once))
            finally:
                if not is_wanted:  # The task was cancelled too early to see these.
                    withdraw()

        def withdraw() -> None:
            streams.forget(ids := [request.id for request in requests])
            for future in submitted:  # If the task was cancelled, they may be queued even so.
                streams.engine.abort(ids)
                future.add_done_callback(lambda _: streams.engine.abort(ids))

        try:
            await off_the_loop(open_and_submit(), threads)
            self._checkers = await streams.result_of(submitted[0])
        except BaseException:
            is_wanted = False
            withdraw()
            raise
        self.results, self._open = results, len(results)
        if self._aborted:
            self.abort()

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> tuple[int, Any]:
        while self._open:
            while self.news:
                index = next(iter(self.news))
                result = self.results[index]
                while result.ended:
                    await self._settle(result)
                del self.news[index]
                if (output := result.take()) is not None:
                    self._open -= output.finished
                    return index, output
            self._streams.check()
            self.changed.clear()
            await self.changed.wait()
        raise StopAsyncIteration

    async def finals(self) -> list[Any]:
        """Wait for the end, and return each prompt's last output."""
        last = {index: output async for index, output in self}
        return [last[index] for index in range(len(last))]

    async def _settle(self, result: Result) -> None:
        sequence, completion = next(iter(result.ended.items()))
        if checkers := self._checkers[sequence]:
            check = CheckOutput(checkers, result.params, completion)
            try:
                completion = await self._streams.call(check)
            except asyncio.CancelledError:
                self._streams.engine.call(AbandonCheck(check.key))
                raise
        result.settle(sequence, completion)

    def abort(self) -> None:
        """End what still runs. Each prompt's last output then says so."""
        self._aborted = True
        for index, result in enumerate(self.results):
            if ids := result.abort():
                self._streams.forget(ids)
                self._streams.engine.abort(ids)
                self.news[index] = None
        self.changed.set()

    def close(self) -> None:
        self.abort()
        for result in self.results:
            for sequence, completion in list(result.ended.items()):
                result.settle(sequence, completion)


class Streams:
    """Owns an engine and the thread that polls it, and sends each update to its Generation."""

    def __init__(self, args: EngineArgs, separate_process: bool) -> None:
        self.routes: dict[int, tuple[Generation, int, Result]] = {}  # by the engine's request id
        self.death: EngineDeadError | None = None
        setup, self.engine = start_for_threads(args, separate_process)
        self.frontend = Frontend(setup, self.engine.limits)
        self.poller = Poller(self.engine, self._on_updates, self._on_death)

    def close(self) -> None:
        self.poller.stop()
        self.frontend.stats.close()

    def check(self) -> None:
        if self.death is not None:
            raise EngineDeadError(str(self.death)) from self.death.__cause__

    async def call(self, call: Call[T]) -> T:
        self.check()
        return await self.result_of(self.engine.call(call))

    async def result_of(self, future: Future[T]) -> T:
        try:
            return await asyncio.wrap_future(future)
        except EngineDeadError as death:  # A future may learn of it before the poller does.
            self._on_death(death)
            raise

    def forget(self, ids: Sequence[int]) -> None:
        for sequence in ids:
            self.routes.pop(sequence, None)

    def _on_updates(self, updates: list[Update]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[Update]] = defaultdict(list)
        for update in updates:
            if route := self.routes.get(update.id):
                by_loop[route[0].loop].append(update)
        for loop, batch in by_loop.items():  # one wake-up for each loop and step
            if not post(loop, partial(self._deliver, batch)):
                self.forget(ids := [update.id for update in batch])
                self.engine.abort(ids)

    def _deliver(self, updates: list[Update]) -> None:
        """On the readers' loop. Stop strings are found here even if nobody is reading."""
        for update in updates:
            if route := self.routes.get(update.id):
                generation, index, result = route
                if result.add(update):
                    del self.routes[update.id]
                    if update.finish_reason is None:
                        self.engine.abort([update.id])
                elif result.params.output_kind is RequestOutputKind.FINAL_ONLY:
                    continue  # Nothing is read before the end, and a wake-up is costly.
                generation.news[index] = None
                generation.changed.set()

    def _on_death(self, death: EngineDeadError) -> None:
        self.death = self.death or death
        for generation in {route[0] for route in list(self.routes.values())}:
            post(generation.loop, generation.changed.set)


async def off_the_loop(work: Iterable[T], threads: Executor | None = None) -> list[T]:
    """Run a generator on another thread. If this is cancelled, it stops at its next item."""
    is_wanted = True
    try:
        items = takewhile(lambda _: is_wanted, work)
        return await asyncio.get_running_loop().run_in_executor(threads, list[T], items)
    finally:
        is_wanted = False


def post(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> bool:
    """Have `loop` run `action`. False if it has closed."""
    try:
        loop.call_soon_threadsafe(action)
    except RuntimeError:
        return False
    return True
