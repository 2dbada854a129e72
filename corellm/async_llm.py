"""Streaming generation for asyncio programs."""

import asyncio
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing, closing, suppress
from typing import Any, Literal, Self

from corellm._options import check_value
from corellm.config import EngineArgs
from corellm.frontend.engines import calls
from corellm.frontend.streams import Generation, Streams, post
from corellm.inputs import PromptType, random_uuid
from corellm.metrics import Metric
from corellm.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput, ScoringRequestOutput
from corellm.pooling_params import PoolingParams
from corellm.sampling_params import SamplingParams

__all__ = ["AsyncLLM"]

_ANSWER_WITHIN = 5  # seconds


class AsyncLLM:
    """An engine on a background thread. Concurrent calls of `generate` share its batches.

    With `separate_process`, it runs in a child process, where a busy caller cannot slow it down.
    Plugins, requests and results then travel by pickle.
    """

    def __init__(self, engine_args: EngineArgs, *, separate_process: bool = False) -> None:
        check_value("engine_args", engine_args, EngineArgs)
        self._streams = Streams(engine_args, separate_process)
        self._finalizer = weakref.finalize(self, self._streams.close)
        self.frontend = self._streams.frontend
        self._running: dict[str, Generation] = {}
        self._probe: tuple[Future[float], float] | None = None  # and when it was sent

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
        self.frontend.require("generate")
        async with aclosing(self._run(prompt, sampling_params, request_id, keywords)) as outputs:
            async for output in outputs:
                yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        **keywords: Any,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yield the one output of a pooling model for `prompt`."""
        check_value("pooling_params", pooling_params, PoolingParams | None)
        params = pooling_params or PoolingParams()
        async for output in self._run(prompt, params, request_id, keywords):
            yield output

    async def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        pooling_params: PoolingParams | None = None,
        **keywords: Any,
    ) -> list[ScoringRequestOutput]:
        """As `LLM.score`."""
        check_value("pooling_params", pooling_params, PoolingParams | None)
        scoring = self.frontend.scoring(data_1, data_2, pooling_params or PoolingParams())
        keywords = self.frontend.inputs.check_keywords(keywords, ["pooling_params"])
        with closing(self.new_generation()) as generation:
            await generation.start(random_uuid(), scoring.prompts, scoring.params, keywords)
            return scoring.scores(await generation.finals())

    def new_generation(self) -> Generation:
        """For corellm's own server, which runs several prompts as one request."""
        return Generation(self._streams)

    async def _run(
        self, prompt: PromptType, params: Any, request_id: str | None, keywords: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        check_value("request_id", request_id, str | None)
        request_id = random_uuid() if request_id is None else request_id
        check_value("trace_headers", headers := keywords.pop("trace_headers", None), Mapping | None)
        own = ["prompt", "sampling_params", "request_id", "trace_headers"]
        keywords = self.frontend.inputs.check_keywords(keywords, own)
        if request_id in self._running:
            raise ValueError(f"A request with the id {request_id!r} is running already.")
        generation = self._running[request_id] = self.new_generation()
        generation.trace_headers = dict(headers or {})
        try:
            await generation.start(request_id, [prompt], params, keywords)
            async for _, output in generation:
                if not output.finished:
                    yield output
        finally:
            if self._running.get(request_id) is generation:
                del self._running[request_id]
            generation.close()
        yield output  # after the id is free, since readers often stop here

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests. Each yields a last output with "abort". Unknown ids are passed over."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if (generation := self._running.pop(name, None)) is None:
                continue
            if generation.loop is asyncio.get_running_loop():
                generation.abort()
            else:
                post(generation.loop, generation.abort)

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        """Either "generate", or the tasks that PoolingParams may name."""
        return self.frontend.tasks

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer."""
        return self.frontend.inputs.tokenizer("get_tokenizer").hf

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_metrics(self) -> list[Metric]:
        self._streams.check()
        asked, of_engine = self._streams.engine.call(calls.GetMetrics()), []
        with suppress(TimeoutError):  # If the engine is frozen, the front end's metrics remain.
            of_engine = asked.result(calls.GetMetrics.patience + 1)
        return [*of_engine, *self.frontend.stats.collect()]

    async def reset_prefix_cache(self) -> bool:
        await self._streams.call(calls.ResetPrefixCache())
        return True

    async def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        """As `LLM.collective_rpc`. It runs between two steps, and open requests then go on."""
        call = calls.CollectiveRpc(method, timeout, args, kwargs)
        return calls.values_of(await self._streams.call(call))

    async def apply_model(self, func: Callable[[Any], Any]) -> list[Any]:
        """Return `func(model)` of every rank."""
        return await self.collective_rpc("apply_model", args=(func,))

    async def sleep(self, level: int = 1) -> None:
        """As `LLM.sleep`. Open requests wait, and compute their KV again once the engine wakes."""
        await self._streams.call(calls.Sleep(level, self.frontend.setup.args.enable_sleep_mode))

    async def wake_up(self, tags: list[str] | None = None) -> None:
        calls.WakeUp.check(await self._streams.call(calls.WakeUp(tags)))

    async def is_sleeping(self) -> bool:
        return bool(await self._streams.call(calls.IsSleeping()))

    async def pause_generation(
        self,
        *,
        mode: Literal["abort", "wait", "keep"] = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        """Run nothing until `resume_generation`. `mode` says what becomes of open requests."""
        check_value("mode", mode, Literal["abort", "wait", "keep"])
        mode = "wait" if wait_for_inflight_requests else mode
        try:
            while mode == "wait" and await self._streams.call(calls.Drain()) > 0:
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:  # Nobody is left to resume an engine that is half paused.
            self._streams.engine.call(calls.Resume())
            raise
        await self._streams.call(calls.Pause(mode == "abort", bool(clear_cache)))

    async def resume_generation(self) -> None:
        await self._streams.call(calls.Resume())

    async def is_paused(self) -> bool:
        return bool(await self._streams.call(calls.IsPaused()))

    async def check_health(self) -> None:
        """Raise EngineDeadError if the engine has stopped."""
        self._streams.check()

    async def check_progress(self, stall_timeout: float = 120) -> None:
        """As `check_health`, and raise TimeoutError if the engine is frozen.

        It is frozen if it does not answer for 5 seconds, or is in a step that began more than
        `stall_timeout` seconds ago.
        """
        self._streams.check()
        if self._probe is None or self._probe[0].done():  # A frozen engine gets only one.
            self._probe = self._streams.engine.call(calls.StepAge()), time.monotonic()
        answer, asked = self._probe
        try:
            patience = max(0, asked + _ANSWER_WITHIN - time.monotonic())
            age = await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(answer)), patience)
        except TimeoutError:
            silence = time.monotonic() - asked
            raise TimeoutError(f"The engine has not answered for {silence:.0f} s.") from None
        if age > stall_timeout:
            raise TimeoutError(f"The engine has been in one step for {age:.0f} s.")

    async def is_ready(self) -> bool:
        """Whether a request would run now: some replica is up, and is not asleep or paused."""
        return await self._streams.call(calls.IsReady())

    @property
    def errored(self) -> bool:
        return self._streams.death is not None

    def shutdown(self) -> None:
        """Stop the engine and give back its memory. Open requests raise EngineDeadError."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.frontend.limits.plugin_methods:
            raise AttributeError(f"AsyncLLM has no attribute {name!r}")

        async def method(*arguments: Any, **keywords: Any) -> Any:
            return await self._streams.call(calls.PluginMethod(name, arguments, keywords))

        return method
