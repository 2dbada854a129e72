"""Owns one engine from start to close, and all that its requests need on the way in and out."""

import gc
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from corellm._checkpoint import Checkpoint, Hub, load_tokenizer
from corellm.config import EngineArgs
from corellm.core import settings
from corellm.core.engine import Engine, StepInterrupted
from corellm.core.request import Request, Update
from corellm.core.startup import Phases, start_engine
from corellm.core.workers import Workers, threads_per_rank
from corellm.errors import EngineDeadError
from corellm.frontend.intake import Intake, sampling_defaults
from corellm.frontend.results import Result
from corellm.frontend.stats import Stats
from corellm.metrics import Metric
from corellm.plugins.context import Services
from corellm.plugins.discovery import PluginSet
from corellm.sampling_params import RequestOutputKind
from corellm.text.chat import load_template
from corellm.text.tokenizer import Tokenizer

logger = logging.getLogger("corellm")


class EngineHost:
    def __init__(self, args: EngineArgs) -> None:
        args._check()
        if not args.model:
            raise ValueError("model is required: a folder or a Hugging Face id.")
        phase = Phases()
        with phase("plugins"):
            reserved = EngineArgs.__dataclass_fields__
            plugins = PluginSet(args.plugins or (), args.disable_plugins or (), reserved=reserved)
            plugins.configure(args.plugin_options)
        with phase("download"):
            hub = Hub(args.hf_token, args.download_dir)
            checkpoint = Checkpoint(args.model, hub, args.revision, args.hf_overrides)
            plugins.model_class(checkpoint.architectures)  # refuse before any weights download
        with phase("config and tokenizer"):
            self.chat_template = load_template(args.chat_template)
            defaults = sampling_defaults(args, checkpoint.generation_config)
            self.tokenizer = tokenizer = _tokenizer(args, checkpoint, hub)
            ends = checkpoint.eos_token_ids()
            if tokenizer is not None and tokenizer.hf.eos_token_id is not None:
                ends.add(tokenizer.hf.eos_token_id)
            self.settings = settings.resolve(args, checkpoint, ends)
            unknown = tokenizer.unknown_ids(self.settings.vocab_size) if tokenizer else []

        self._services, self._workers = Services(hub, tokenizer), Workers()
        self._engine: Engine | None = None
        self._death = "The engine was closed."
        try:
            with self._on_device():
                self._engine = start_engine(
                    self.settings,
                    checkpoint,
                    plugins,
                    args.plugin_options,
                    self._services,
                    unknown,
                    self._workers,
                    phase,
                )
        except BaseException as error:
            del plugins  # with the frames below, it holds what was loaded so far
            _drop_frames(error)
            self.close()
            raise
        pool = self._engine.scheduler.cache.num_blocks * self.settings.block_size
        self.intake = Intake(args, self.settings, pool, tokenizer, defaults, plugins.request_fields)
        self._stats = Stats(phase)
        logger.info(
            "%s is ready on %s in %s, with KV for %d tokens. Start-up: %s.",
            *(args.model, self.settings.device, self.settings.dtype, pool),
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
            elif self.settings.tensor_parallel_size > 1:  # the ranks share this machine's cores
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(threads_per_rank(self.settings.tensor_parallel_size))
            yield

    def prepare(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        keywords: Mapping[str, Any],
        seed: int,
        output_kind: RequestOutputKind | None = None,
    ) -> tuple[Result, list[Request]]:
        """Check one prompt, on any thread. Its requests must then be added or discarded."""
        engine, prompt = self.engine, self.intake.read(prompt)
        params = self.intake.resolve(prompt, params, keywords)
        params.output_kind = output_kind or params.output_kind
        requests: list[Request] = []
        try:
            for new in self.intake.requests(prompt, params, seed):
                requests.append(engine.prepare(new))
        except BaseException:
            self.discard(requests)
            raise
        handlers = {r.id: {n: engine.handlers.by_plugin[n] for n in r.states} for r in requests}
        shown = self.intake.keywords
        record = self._stats.record
        return Result(request_id, prompt, params, handlers, self.tokenizer, shown, record), requests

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
        own = self._stats.collect(self.engine)
        return own + [metric for collect in self._services.metrics for metric in collect()]

    def plugin_method(self, owner: object, name: str) -> Callable[..., Any]:
        if name not in self._services.methods:
            raise AttributeError(f"{type(owner).__name__} has no attribute {name!r}")
        return self._services.methods[name][1]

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
        self._services.metrics.clear()
        self._services.methods.clear()
        gc.collect()  # layers and their hooks refer to one another
        if self.settings.device.type == "cuda":
            with suppress(RuntimeError), torch.cuda.device(self.settings.device):
                torch.cuda.empty_cache()


def _tokenizer(args: EngineArgs, checkpoint: Checkpoint, hub: Hub) -> Tokenizer | None:
    if args.skip_tokenizer_init:
        return None
    if not args.tokenizer and not args.tokenizer_revision:
        return Tokenizer(load_tokenizer(checkpoint.folder, checkpoint.config))
    folder = hub.folder(args.tokenizer or checkpoint.name, args.tokenizer_revision)
    return Tokenizer(load_tokenizer(folder))


def _drop_frames(error: BaseException | None) -> None:
    """Free the tensors that an error's traceback would keep alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__
