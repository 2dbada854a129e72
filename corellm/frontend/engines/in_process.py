"""An engine in the caller's thread. It owns the core from start to close."""

import gc
import logging
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress

import torch

from corellm.cluster import launcher_for
from corellm.core.engine import EngineCore
from corellm.core.execution import waits
from corellm.core.messages import NewRequest, Update
from corellm.core.ranks.executor import Executor
from corellm.core.readout.sampling import StepInterrupted
from corellm.core.scheduling.request import Request
from corellm.core.startup import start_engine
from corellm.errors import EngineDeadError
from corellm.frontend.engines.base import Checkers, Engine, T, run_into
from corellm.frontend.engines.calls import Call
from corellm.frontend.engines.preparing import prepare_all
from corellm.frontend.setup import ModelSetup
from corellm.plugins.context import Services

logger = logging.getLogger("corellm")


class InProcessEngine(Engine):
    """`poll` runs one step, and every future is done by the time that it is returned."""

    def __init__(self, setup: ModelSetup) -> None:
        self._plugins, self._services = setup.plugins, Services(setup.hub, setup.tokenizer)
        self._executor = Executor(launcher_for(setup.args))
        self._core: EngineCore | None = None
        self._device, self._death = torch.device("cpu"), "The engine was closed."
        self._held: dict[int, Request] = {}  # prepared, and waiting for an earlier one to end
        self._successors: dict[int, deque[int]] = {}  # the held ids that wait for this id to end
        try:
            spec = setup.rank_spec(self._executor.launcher.device)
            self._device, options = spec.settings.device, setup.args.plugin_options
            with setup.phase("download"):
                files = setup.checkpoint.weight_files() if spec.has_weights else []
            if setup.args.load_format == "safetensors" and files[0].suffix == ".bin":
                raise ValueError(
                    f"load_format is 'safetensors', and the model has {files[0].name}."
                )
            self._services.weight_files = files
            with self._on_device():
                self._core = start_engine(
                    spec, setup.plugins, options, self._services, self._executor, setup.phase
                )
        except BaseException as error:
            _drop_frames(error)
            self.close()
            raise
        self._core.held_back = self._held
        self.limits = self._core.limits
        logger.info(
            "%s is ready on %s in %s, with KV for %d tokens. Start-up: %s.",
            *(setup.args.model, self._device, spec.settings.dtype, self.limits.max_cached_tokens),
            ", ".join(f"{name} {seconds:.1f} s" for name, seconds in setup.phase.items()),
        )

    @property
    def core(self) -> EngineCore:
        return self.check_open()

    def check_open(self) -> EngineCore:
        if (core := self._core) is None:
            raise EngineDeadError(self._death)
        return core

    def submit(
        self, requests: Sequence[NewRequest], at_once: int | None = None
    ) -> Future[Checkers]:
        def prepare_and_add() -> Checkers:
            self.check_ranks()
            prepared, checkers = self.prepare(requests)
            self.add(prepared, at_once)
            return checkers

        return run_into(Future(), prepare_and_add)

    def prepare(self, requests: Sequence[NewRequest]) -> tuple[list[Request], Checkers]:
        """The part of `submit` that may be slow, and that any thread may run."""
        core = self.core
        prepared = prepare_all(core, requests)
        return prepared, {request.id: core.handlers.checkers(request) for request in prepared}

    def add(self, requests: list[Request], at_once: int | None) -> None:
        first = requests[:at_once]
        for request in first:
            self.core.scheduler.add(request)
        if later := {request.id: request for request in requests[len(first) :]}:
            self._held |= later
            line = deque(later)
            self._successors |= {request.id: line for request in first}

    def _admit_successors(self, ended: Iterable[int]) -> None:
        """Let a held request take the place of each that has ended."""
        for request_id in ended:
            line = self._successors.pop(request_id, None)
            while line:
                if request := self._held.pop(line.popleft(), None):
                    self.core.scheduler.add(request)
                    self._successors[request.id] = line
                    break

    def abort(self, ids: Iterable[int]) -> None:
        if self._core is not None:
            with self._running() as core:
                for request_id in (ids := list(ids)):
                    if request_id in self._held:
                        core.discard(self._held.pop(request_id))
                    core.scheduler.abort(request_id)
                self._admit_successors(ids)
                # There may be no further poll, and a stage times out if its result is never taken.
                if not core.scheduler.running:
                    core.catch_up()

    def poll(self) -> list[Update]:
        with self._running() as core:
            core.step_began = time.monotonic()
            updates, core.step_began = core.step(), None
        if self._successors:
            updates += self._abort_successors(core, updates)
            self._admit_successors([update.id for update in updates if update.finish_reason])
        return updates

    def _abort_successors(self, core: EngineCore, updates: list[Update]) -> list[Update]:
        """A pause aborts the scheduler's requests. Those that wait here for them must end too."""
        aborted = [update.id for update in updates if update.finish_reason == "abort"]
        waiting = [each for first in aborted for each in self._successors.pop(first, ())]
        ended = []
        for request_id in waiting:
            if request := self._held.pop(request_id, None):
                core.discard(request)
                ended.append(Update(request_id, [], "abort"))
        return ended

    def call(self, call: Call[T]) -> Future[T]:
        return run_into(Future(), self.run, call)

    def run(self, call: Call[T]) -> T:
        if not call.between_steps:
            return call.run(self.core)
        with self._running() as core:
            return call.run(core)

    def check_ranks(self) -> None:
        """Raise if another rank has died, which no step would notice while the engine is idle."""
        if reason := self._executor.failure():
            raise self._die(reason)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Set torch up for the engine's work, and leave the caller's settings as they were."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if self._device.type == "cuda":
                stack.enter_context(torch.cuda.device(self._device))
            elif self._executor.launcher.size > 1:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._executor.launcher.threads)
            yield

    @contextmanager
    def _running(self) -> Iterator[EngineCore]:
        """A failure in here may leave the core in any state, so it stops the engine."""
        core = self.core
        try:
            with self._on_device():
                yield core
        except StepInterrupted:
            raise KeyboardInterrupt from None
        except KeyboardInterrupt:
            if self._executor.launcher.size > 1:
                self._die("It was interrupted in mid-step, and its ranks no longer agree.")
            raise
        except Exception as error:
            _drop_frames(error)
            cause = self._executor.failure(patience=1) or f"{type(error).__name__}: {error}"
            raise self._die(cause) from error

    def _die(self, reason: str) -> EngineDeadError:
        self._death = f"The engine has stopped. {reason}"
        logger.error("%s", self._death)
        self.close()
        return EngineDeadError(self._death)

    def close(self) -> None:
        core, self._core = self._core, None
        if core is not None:
            held, self._held = self._held, {}
            for request in (core.scheduler.running | core.scheduler.waiting | held).values():
                with suppress(Exception):  # After a failure, plugins may be in any state.
                    core.scheduler.abort(request.id)
                    core.discard(request)
            vars(core).clear()  # Whoever still holds the core holds none of its memory.
        self._executor.close()
        self._plugins.release()
        self._services.metrics.clear()
        self._services.methods.clear()
        gc.collect()  # Layers and their hooks refer to one another.
        if self._device.type == "cuda":
            with suppress(RuntimeError), torch.cuda.device(self._device):
                waits.empty_cache()


def _drop_frames(error: BaseException | None) -> None:
    """Free the tensors that an error's traceback would keep alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__
