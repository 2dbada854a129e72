"""Runs a batch of prompts to its end, on the caller's thread."""

import itertools
import numbers
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from corellm._interpreter import rare_collections
from corellm.core.messages import NewRequest
from corellm.frontend.engines.base import Engine
from corellm.frontend.engines.calls import CheckOutput
from corellm.frontend.frontend import Frontend
from corellm.frontend.progress import Progress, interrupts_between_steps
from corellm.frontend.results import Result
from corellm.sampling_params import RequestOutputKind, SamplingParams

Bar = bool | Callable[..., Any]
Read = Callable[[Any, Mapping[str, Any]], Any]
_MEDIA_THREADS = min(16, os.cpu_count() or 1)


class Offline:
    def __init__(self, engine: Engine, frontend: Frontend) -> None:
        self._engine, self._frontend = engine, frontend
        self._lock = threading.Lock()
        self._user: threading.Thread | None = None
        self._numbers = itertools.count()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Calls from several threads take turns, because the engine runs on the caller's."""
        if self._user is threading.current_thread():
            raise RuntimeError("An LLM cannot be called from inside one of its own calls.")
        with self._lock:
            self._user = threading.current_thread()
            try:
                yield
            finally:
                self._user = None

    def run(
        self,
        batch: Sequence[Any],
        params: Sequence[Any],
        keywords: Mapping[str, Any],
        bar: Bar,
        read: Read = lambda prompt, keywords: prompt,
    ) -> list[Any]:
        """Return an output for each of `batch`. If any is bad, none runs."""
        columns = {name: one_each(name, value, len(batch)) for name, value in keywords.items()}

        def work() -> list[Any]:
            results, requests = self._open(batch, params, columns, read)
            self._drive(results, requests, bar)
            return [output for result in results if (output := result.take()) is not None]

        with self.turn(), rare_collections():
            return self._engine.once((batch, params, columns), work)

    def _open(
        self,
        batch: Sequence[Any],
        params: Sequence[Any],
        columns: Mapping[str, Sequence[Any]],
        read: Read,
    ) -> tuple[list[Result], list[NewRequest]]:
        frontend, final = self._frontend, RequestOutputKind.FINAL_ONLY
        results, requests = [], []
        checked: object = None  # the settings of the prompt before, which this one may share
        keywords = [
            {name: values[at] for name, values in columns.items() if values[at] is not None}
            for at in range(len(batch))
        ]
        with closing(self._read_each(batch, keywords, read)) as prompts:
            for position, own in enumerate(keywords):
                name, seed = str(next(self._numbers)), frontend.inputs.next_seed()
                try:
                    prompt = next(prompts)
                    settings = _fingerprint(params[position]), {k: id(v) for k, v in own.items()}
                    if settings != checked:
                        open_prompt = frontend.opener(params[position], own, final)
                        checked = settings
                    result, new = open_prompt(name, prompt, seed)
                except ValueError as error:
                    raise _at_position(position, error) from error.__cause__
                results.append(result)
                requests += new
        return results, requests

    def _read_each(
        self, batch: Sequence[Any], keywords: Sequence[Mapping[str, Any]], read: Read
    ) -> Generator[Any, None, None]:
        """Processing an image takes about as long as running it, so several threads do that."""
        frontend, inputs = self._frontend, self._frontend.inputs
        if frontend.setup.media is None or "generate" not in frontend.tasks or len(batch) == 1:
            yield from map(read, batch, keywords)
            return
        with ThreadPoolExecutor(_MEDIA_THREADS, "corellm-media") as pool:
            yield from pool.map(
                lambda *item: inputs.expand(inputs.read(read(*item))), batch, keywords
            )

    def _drive(self, results: list[Result], requests: list[NewRequest], bar: Bar) -> None:
        """Submit the requests, and poll the engine until each has ended."""
        engine = self._engine
        running = {request_id: result for result in results for request_id in result.unfinished}
        with ExitStack() as stack:
            stack.callback(engine.abort, running)
            try:
                checkers = engine.submit(requests).result()
            except ValueError as error:  # A plugin has refused one.
                if (result := running.get(getattr(error, "request_id", -1))) is None:
                    raise
                raise _at_position(results.index(result), error) from error.__cause__
            requests.clear()  # so that each is freed as it ends
            allow_interrupt = stack.enter_context(interrupts_between_steps())
            progress = stack.enter_context(closing(Progress(len(results), bar)))
            while running:
                allow_interrupt()
                ended, finished = [], 0
                for update in engine.poll():
                    if (result := running.get(update.id)) is None:
                        continue
                    progress.output_tokens += len(update.token_ids)
                    if not result.metrics.first_token_ts:
                        progress.input_tokens += len(result.prompt.token_ids)
                    if result.add(update):
                        ended.append(update.id)
                        output = result.ended[update.id]
                        if plugins := checkers[update.id]:
                            check = CheckOutput(plugins, result.params, output)
                            output = engine.call(check).result()
                        result.settle(update.id, output)
                        finished += not running.pop(update.id).unfinished
                if ended:
                    engine.abort(ended)  # The engine knows nothing of stop strings.
                progress.update(finished)


def _fingerprint(params: Any) -> object:
    """Scripts often build the same settings anew for each prompt. Those have equal fingerprints."""
    if type(params) is not SamplingParams:
        return id(params)
    return [
        (name, type(value), value if type(value) in (int, float) else id(value))
        for name, value in vars(params).items()
        if name not in ("stop", "stop_token_ids") or type(value) is not list or value
    ]


def as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Number) else batch


def one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"There are {count} prompts and {len(value)} values of {name}.")
    return value


def _at_position(position: int, error: ValueError) -> ValueError:
    is_unknown_argument = isinstance(error, TypeError)
    kind = type(error) if is_unknown_argument else ValueError
    return kind(f"Request {position}: {error}").with_traceback(error.__traceback__)
