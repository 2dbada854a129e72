"""Streaming generation for asyncio programs."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Iterable
from functools import partial
from typing import Any, Self

from corellm._options import check_value
from corellm.config import EngineArgs
from corellm.core.request import Request
from corellm.errors import EngineDeadError
from corellm.frontend.host import EngineHost
from corellm.frontend.loop import EngineLoop, Stream
from corellm.frontend.results import Result
from corellm.inputs import PromptType, random_uuid
from corellm.metrics import Metric
from corellm.outputs import RequestOutput
from corellm.sampling_params import SamplingParams

__all__ = ["AsyncLLM"]


class AsyncLLM:
    """An engine on a background thread. Concurrent calls of `generate` share its batches."""

    def __init__(self, engine_args: EngineArgs) -> None:
        check_value("engine_args", engine_args, EngineArgs)
        self._host = EngineHost(engine_args)
        self._loop = EngineLoop(self._host)
        self._finalizer = weakref.finalize(self, self._loop.stop)
        self._streams: dict[str, Stream] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **keywords: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield outputs as `sampling_params.output_kind` asks. The last has `finished` set.

        A slow reader gets fewer, larger outputs. Closing or cancelling this aborts the request.
        """
        self._loop.check()
        check_value("request_id", request_id, str | None)
        request_id = random_uuid() if request_id is None else request_id
        own = ["prompt", "sampling_params", "request_id"]
        keywords = self._host.intake.check_keywords(keywords, own)
        if request_id in self._streams:
            raise ValueError(f"A request with the id {request_id!r} is running already.")
        stream = self._streams[request_id] = Stream()
        try:
            result, requests = await self._prepare(request_id, prompt, sampling_params, keywords)
            stream.result = result
            self._loop.submit(stream, requests)
            if stream.aborted:
                self._abort(stream)
            while True:
                await stream.changed.wait()
                stream.changed.clear()
                output = result.take()
                if output is not None and output.finished:
                    break
                if stream.error is not None:
                    self._loop.check()
                if output is not None:
                    yield output
        finally:
            del self._streams[request_id]
            self._abort(stream)
        yield output  # after the id is free, since readers often stop here

    async def _prepare(
        self, request_id: str, prompt: Any, params: Any, keywords: dict[str, Any]
    ) -> tuple[Result, list[Request]]:
        """Tokenizing and the plugins' preparation can be slow, so they run on another thread."""
        seed = self._host.intake.next_seed()
        work = partial(self._host.prepare, request_id, prompt, params, keywords, seed)
        future = asyncio.get_running_loop().run_in_executor(None, work)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            future.add_done_callback(self._discard)
            raise

    def _discard(self, preparing: asyncio.Future[tuple[Result, list[Request]]]) -> None:
        if preparing.exception() is None:
            self._host.discard(preparing.result()[1])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests. Each yields a last output with "abort". Unknown ids are passed over."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if (stream := self._streams.get(name)) is None:
                continue
            if stream.loop is asyncio.get_running_loop():
                self._abort(stream)
            else:
                stream.post(partial(self._abort, stream))

    def _abort(self, stream: Stream) -> None:
        stream.aborted = True
        if stream.result is not None:
            self._loop.abort(stream.result.abort())
            stream.changed.set()

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer."""
        return self._host.intake.tokenizer("get_tokenizer").hf

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_metrics(self) -> list[Metric]:
        return self._host.metrics()

    async def reset_prefix_cache(self) -> bool:
        self._loop.soon(self._host.engine.scheduler.cache.forget)
        return True

    async def check_health(self) -> None:
        """Raise EngineDeadError if the engine has stopped."""
        self._loop.check()

    @property
    def errored(self) -> bool:
        return isinstance(self._loop.death, EngineDeadError)

    def shutdown(self) -> None:
        """Stop the engine and give back its memory. Open requests raise EngineDeadError."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(asyncio.to_thread, self._host.plugin_method(self, name))
