"""The program that every rank runs.

Rank 0 calls each of these methods itself, and has the other ranks make the same call, so that all
of them reach their collectives in the same order. It alone adds scheduling and sampling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from corellm.core.execution import determinism, waits
from corellm.core.execution.cache_pool import CachePool
from corellm.core.execution.encodings import Encodings
from corellm.core.execution.graphs import Graphs
from corellm.core.execution.inputs import Rows
from corellm.core.execution.loader import build_model, load_model
from corellm.core.execution.memory import MemoryBudget
from corellm.core.execution.model_runner import ModelRunner
from corellm.core.execution.sleep import WEIGHTS, SleepingAllocator
from corellm.core.execution.slots import Slots
from corellm.core.execution.stages import Boundaries
from corellm.core.ranks.groups import Groups
from corellm.core.readout import logprobs
from corellm.core.readout.base import Readout
from corellm.core.readout.pooling import Pooler, replace_head
from corellm.core.readout.prompt_scores import PromptScores
from corellm.core.readout.sampling import Sampling
from corellm.core.scheduling.geometry import CacheGeometry
from corellm.core.scheduling.request import Plan
from corellm.core.settings import Settings
from corellm.core.step import MAX_FORCED, Step
from corellm.layers import LayerContext, WeightFormat
from corellm.layers.context import Allocator
from corellm.plugins import Span
from corellm.plugins.context import Services
from corellm.plugins.discovery import PluginSet, blame


@dataclass(frozen=True)
class RankSpec:
    """What to build. Every rank gets a copy, with its own device and number in `settings`."""

    settings: Settings
    model_class: type
    has_weights: bool = True
    load_advice: str = ""
    """What to tell the user if the model's class refuses the config."""
    worker_extension: type | None = None
    weight_format: WeightFormat | None = None
    largest_spans: Sequence[Span] = ()
    """What a GPU encodes as it measures its memory."""


class Loaded(NamedTuple):
    """What a rank knows of its layers once they are built. Pipeline stages differ in these."""

    takes_drafts: bool
    has_kv: bool
    blocks_per_state: int
    bytes_per_block: int
    embedding_width: int | None


class Rank:
    def __init__(
        self, spec: RankSpec, groups: Groups, plugins: PluginSet, services: Services
    ) -> None:
        self.spec, self.settings = spec, spec.settings
        self._groups, self.group = groups, groups.stage
        self._boundaries: Boundaries | None = None
        self._plugins, self._services = plugins, services
        self._budget = MemoryBudget(spec.settings)
        self.runners: list[ModelRunner] = []  # the model's, and on rank 0 any draft model's
        self.readouts: list[Readout] = []
        self.graphs = Graphs()
        self.sleeper = SleepingAllocator()
        self._budget.outside_torch = self.sleeper.bytes_in_regions
        self.worker: Any = None  # what `collective_rpc` calls methods of, once it is first used

    def load(self) -> Loaded:
        """Load this rank's share of the model, and let the plugins extend it."""
        settings, backend = self.settings, None
        extensions = self._plugins.build("corellm_model_extension", settings, self._services)
        if settings.attention_backend:
            name, backend_class = settings.attention_backend
            with blame(name, ValueError):
                backend = backend_class(settings)
        if settings.deterministic:
            determinism.check_settings(settings, extensions)
        where = settings.device, settings.dtype, settings.max_model_len, self.group
        self._context = context = LayerContext(
            *where,
            settings.deterministic,
            backend,
            self.sleeper if settings.can_sleep else Allocator(),
            _weight_format=self.spec.weight_format,
            expert_parallel=settings.expert_parallel,
            max_drafts=max(settings.max_drafts, MAX_FORCED),
            stage=settings.stage,
        )
        with self._budget.fitting("The weights and the plugins' buffers"):
            spec, files = self.spec, self._services.weight_files
            model = build_model(spec.model_class, settings.config, context, spec.load_advice)
            if settings.expert_parallel and not model._experts:
                raise ValueError(
                    f"enable_expert_parallel is set, and {settings.model} has no experts that "
                    "corellm can split. Leave the option out."
                )
            if settings.pooling:
                replace_head(model, settings.config, settings.pooling)
            if settings.stage.count > 1:
                neighbours = self._groups.before, self._groups.after
                self._boundaries = Boundaries(model, context, settings, *neighbours)
            load_model(model, files if spec.has_weights else None, context, self._budget)
            for name, extension in extensions.items():
                with blame(name, ValueError, torch.OutOfMemoryError):
                    extension.attach(model)
            cache = CachePool(model, context, settings.block_size)
            # Tables with a row for each position need no more rows than the cache has room for.
            longest = self._budget.longest_possible(cache.bytes_per_token, len(cache.windows))
            context.max_model_len = longest
            self.settings = settings = replace(settings, max_model_len=longest)
            may_have_states = bool(cache.stateful or self._boundaries)  # Another stage may.
            self.slots = slots = Slots(settings, len(cache.windows) + may_have_states)
            runner = ModelRunner(model, settings.vocab_size, cache, slots, settings, extensions)
        self.runner, self._extensions = runner, extensions
        self.runners.append(runner)
        self.encodings = Encodings(model, settings, self.group)
        if settings.stage.is_last and settings.pooling:
            self.readouts = [Pooler(settings, settings.pooling, runner)]
        elif settings.stage.is_last:
            sampling = Sampling(settings, runner, slots, self.group)
            self.readouts = [PromptScores(runner, slots, context), sampling]
        width = runner.embedding_width()
        if width and settings.graphs and settings.prompt_embeds_in_graphs:
            runner.declare_input("embeds", [width], settings.dtype)
            runner.declare_input("has_embeds", [], torch.bool)
        sizes = cache.blocks_per_state, cache.bytes_per_block
        return Loaded(cache.takes_drafts, cache.has_kv, *sizes, width)

    def measure(self, frees_windows: bool, blocks_per_state: int) -> CacheGeometry:
        """Return the largest cache that fits beside all else."""
        settings, budget, cache, headroom = self.settings, self._budget, self.runner.cache, 0
        cache.arrange(frees_windows, blocks_per_state)
        if self._boundaries:
            self._boundaries.connect()
        if settings.device.type == "cuda":
            waits.empty_cache()
            at_rest = budget.used()
            with budget.fitting("The largest steps"):
                for runner in self.runners:
                    runner.rehearse(settings.max_num_batched_tokens)
                encodings = self.encodings.rehearse(self.spec.largest_spans)
            # torch now holds the largest pass's memory, and the graphs take up to as much again.
            # Sampling holds the logits, a copy for logprobs, their temporaries, and a graph's.
            rows = 5 * settings.max_sampled_rows + 6 * logprobs.ROWS_AT_ONCE
            headroom = budget.used() - at_rest + encodings + rows * settings.vocab_size * 4
        per_block = sum(runner.cache.bytes_per_block for runner in self.runners)
        geometry = CacheGeometry(settings.block_size, cache.windows, 0, blocks_per_state)
        return replace(geometry, num_blocks=budget.size_cache(geometry, per_block, headroom))

    def start(self, geometry: CacheGeometry) -> None:
        """Allocate the cache. On a GPU, also compile the kernels and capture the graphs."""
        settings = self.settings
        with self._budget.fitting("The KV pool and the CUDA graphs"):
            for runner in self.runners:
                runner.cache.allocate(geometry)
            if self._boundaries:
                self._boundaries.check(self.runner)
            if settings.deterministic:
                determinism.check_model(self.runner, settings.stage.is_last)
            for runner in self.runners if settings.device.type == "cuda" else ():
                runner.compile_and_capture(self.graphs)
                if settings.stage.is_last and not settings.pooling:
                    runner.compile_head()
            for readout in self.readouts:
                readout.warm_up(self.graphs)

    def execute(self, commands: Sequence[tuple[str, Any]]) -> None:
        """Carry out what the plugins have sent to their model extensions."""
        for name, command in commands:
            with blame(name):
                self._extensions[name].execute(command)

    def refresh(self) -> int:
        """Drop what was computed from the weights. Return how many a deep sleep left unloaded."""
        self.encodings.clear()
        unloaded = len(self.runner.model._unloaded)
        lacks_weights = WEIGHTS in self.sleeper.asleep or unloaded > 0  # Extensions may read them.
        if not (self.settings.can_sleep and self.on_any_rank(lacks_weights)):
            for name, extension in self._extensions.items():
                with blame(name):
                    extension.refresh()
        return unloaded

    def on_any_rank(self, flag: bool) -> bool:
        return self._groups.world._any(flag, self.settings.device)

    def sleep(self, level: int) -> None:
        caches = [runner.cache.memory for runner in self.runners]
        self.sleeper.sleep(self.runner.model, caches, level)

    def wake(self, tags: Sequence[str]) -> bool:
        """Return whether it worked. What one rank has no memory for stays asleep on all."""
        has_woken = all(self.sleeper.wake(tag, self.on_any_rank) for tag in tags)
        self.refresh()
        return has_woken

    def begin_step(self, step: Step) -> list[Any]:
        """Enqueue the forward pass, and what each read-out can do at once."""
        self.execute(step.commands)
        self.slots.update(step)
        self.runner.cache.copy_states(step.cache.new_states)
        encoded = self.encodings.gather(step.media, step.counts) if step.media else {}
        if ends := self._boundaries:
            if step.media:
                failed = ends.pass_on(self.encodings.failed_rows, len(step.slots))
                self.encodings.failed_rows = failed
            ends.receive(int(step.counts.sum()))
        forward = self.runner.forward(
            Rows(step.slots, step.starts, step.counts), step.inputs, encoded
        )
        if ends:
            ends.send(len(forward.slots))
        self.runner.cache.copy_states(step.cache.snapshots)
        return [readout.begin(step, forward) for readout in self.readouts]

    def finish_step(self, step: Step, pending: list[Any], plan: Plan | None = None) -> None:
        for readout, own in zip(self.readouts, pending, strict=True):
            readout.finish(step, own, plan)

    def close(self) -> None:
        """Destroy the graphs, and only then leave the group, whose collectives they may hold."""
        self.graphs.destroy()
        if self._boundaries:
            self._boundaries.close()
        for group in self._groups:
            group._leave()
        vars(self).clear()  # Whoever still holds the rank holds none of its memory.
