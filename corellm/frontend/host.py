"""Owns one engine from start to close, and stops it cleanly when a step fails."""

import gc
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch

from corellm.cluster import launcher_for
from corellm.core import settings
from corellm.core.engine import Engine, StepInterrupted
from corellm.core.request import NewRequest, Request, Update
from corellm.core.startup import start_engine
from corellm.core.workers import Workers
from corellm.errors import EngineDeadError
from corellm.frontend.assets import Assets
from corellm.frontend.intake import EngineFacts
from corellm.frontend.stats import engine_metrics
from corellm.metrics import Gauge, Metric
from corellm.outputs import CompletionOutput
from corellm.plugins import RequestHandler
from corellm.plugins.context import Services
from corellm.sampling_params import SamplingParams

logger = logging.getLogger("corellm")

T = TypeVar("T")


class EngineHost:
    def __init__(self, assets: Assets) -> None:
        args, tokenizer, phase = assets.args, assets.tokenizer, assets.phase
        with phase("config and tokenizer"):
            ends = assets.checkpoint.eos_token_ids()
            if tokenizer is not None and tokenizer.hf.eos_token_id is not None:
                ends.add(tokenizer.hf.eos_token_id)
            pooling = assets.recipe.pooling if assets.recipe else None
            launcher = launcher_for(args)
            try:
                backend = assets.plugins.attention_backend(args.attention_backend)
                resolved = settings.resolve(
                    args, assets.checkpoint, ends, pooling, launcher.device, backend
                )
                unknown = tokenizer.unknown_ids(resolved.vocab_size) if tokenizer else []
            except BaseException:
                launcher.close()
                raise

        self.settings, self._plugins, self._phases = resolved, assets.plugins, phase
        self._services, self._workers = Services(assets.hub, tokenizer), Workers(launcher)
        self._engine: Engine | None = None
        self._death = "The engine was closed."
        try:
            with self._on_device():
                self._engine = start_engine(
                    resolved,
                    assets.checkpoint,
                    assets.model_class,
                    assets.plugins,
                    args.plugin_options,
                    self._services,
                    unknown,
                    self._workers,
                    phase,
                )
        except BaseException as error:
            _drop_frames(error)
            self.close()
            raise
        self.facts = EngineFacts(
            resolved.vocab_size,
            resolved.eos_token_ids,
            resolved.max_model_len,
            resolved.max_num_seqs,
            self._engine.scheduler.cache.num_blocks * resolved.block_size,
            frozenset(self._services.methods),
        )
        logger.info(
            "%s is ready on %s in %s, with KV for %d tokens. Start-up: %s.",
            *(args.model, resolved.device, resolved.dtype, self.facts.pool_tokens),
            ", ".join(f"{name} {seconds:.1f} s" for name, seconds in phase.items()),
        )

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise EngineDeadError(self._death)
        return self._engine

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Set torch up for the engine's work, and leave the caller's settings as they were."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if self.settings.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.settings.device))
            elif self.settings.tensor_parallel_size > 1:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._workers.launcher.threads)
            yield

    def prepare(self, requests: Sequence[NewRequest]) -> list[Request]:
        """Let the plugins see some requests, on any thread. Then `add` or `discard` the result."""
        prepared: list[Request] = []
        try:
            for request in requests:
                prepared.append(self.engine.prepare(request))
        except BaseException as error:
            error.sequence = requests[len(prepared)].id  # type: ignore[attr-defined]
            self.discard(prepared)
            raise
        return prepared

    def checkers(self, request: Request) -> list[str]:
        """The plugins that want to see a prepared request's result."""
        handlers = self.engine.handlers.by_plugin
        default = RequestHandler.on_finish
        return [name for name in request.states if type(handlers[name]).on_finish is not default]

    def check(
        self, checkers: Sequence[str], params: SamplingParams, completion: CompletionOutput
    ) -> CompletionOutput:
        """Let those plugins add to a whole completion, or fail it. On any thread."""
        for name in checkers:
            handler = self.engine.handlers.by_plugin[name]
            try:
                if completion.finish_reason in ("stop", "length"):
                    handler.on_finish(params, completion)
            except Exception as error:
                stop = completion.stop_reason
                cut = f", which the stop string {stop!r} ended" if isinstance(stop, str) else ""
                completion.finish_reason, completion.stop_reason = "error", None
                completion.error = f"Plugin {name!r} rejected the output{cut}: {error}"
        return completion

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.engine.scheduler.add(request)

    def discard(self, requests: Iterable[Request]) -> None:
        for request in requests if self._engine else ():
            self.engine.discard(request)

    def abort(self, ids: Iterable[int]) -> None:
        if self._engine is not None:
            with self._running() as engine:
                for request_id in ids:
                    engine.scheduler.abort(request_id)

    def step(self) -> list[Update]:
        with self._running() as engine:
            return engine.step()

    def check_workers(self) -> None:
        """Notice a dead worker even while no step runs."""
        if reason := self._workers.failure():
            self._die(reason)
        _ = self.engine

    @contextmanager
    def _running(self) -> Iterator[Engine]:
        """A failure in here may leave the engine in any state, so it stops the engine."""
        engine = self.engine
        try:
            with self._on_device():
                yield engine
        except StepInterrupted:
            raise KeyboardInterrupt from None
        except KeyboardInterrupt:
            if self.settings.tensor_parallel_size > 1:
                self._die("It was interrupted in mid-step, and its ranks no longer agree.")
            raise
        except Exception as error:
            del engine
            _drop_frames(error)
            self._die(self._workers.failure(patience=1) or f"{type(error).__name__}: {error}")
            raise EngineDeadError(self._death) from error

    def _die(self, reason: str) -> None:
        self._death = f"The engine has stopped. {reason}"
        logger.error("%s", self._death)
        self.close()

    def metrics(self) -> list[Metric]:
        found = list(engine_metrics(self.engine))
        for phase, seconds in self._phases.items():
            found.append(Gauge("corellm:startup_seconds", seconds, labels={"phase": phase}))
        return found + [metric for collect in self._services.metrics for metric in collect()]

    def reset_prefix_cache(self) -> None:
        self.engine.scheduler.cache.forget()

    def once(self, subject: object, work: Callable[[], T]) -> T:
        """Return `work()`. Where every rank runs the user's program, rank 0 does it for all."""
        return work()

    def call_plugin(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        _ = self.engine
        return self._services.methods[name][1](*arguments, **keywords)

    def close(self) -> None:
        """Give back the memory and end the workers. Closing twice is harmless."""
        engine, self._engine = self._engine, None
        if engine is not None:
            scheduler = engine.scheduler
            for request_id in [*scheduler.running, *scheduler.waiting]:
                with suppress(Exception):  # after a failure, plugins may be in any state
                    scheduler.abort(request_id)
            vars(engine).clear()  # whoever still holds the engine holds none of its memory
        self._workers.close()
        self._plugins.release()
        self._services.metrics.clear()
        self._services.methods.clear()
        gc.collect()  # layers and their hooks refer to one another
        if self.settings.device.type == "cuda":
            with suppress(RuntimeError), torch.cuda.device(self.settings.device):
                torch.cuda.empty_cache()


def _drop_frames(error: BaseException | None) -> None:
    """Free the tensors that an error's traceback would keep alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__
