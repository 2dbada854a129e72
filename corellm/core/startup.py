"""Builds an engine, in the order that its memory budget needs: the KV pool comes last."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from corellm._checkpoint import Checkpoint, Weights
from corellm.core.drafting import Drafting, Runtime
from corellm.core.engine import Engine, PoolingEngine
from corellm.core.handlers import Handlers
from corellm.core.kv_cache import KVCache
from corellm.core.memory import MemoryBudget
from corellm.core.runner import Runner
from corellm.core.sampler import Sampler
from corellm.core.sampling_graphs import SamplingGraphs
from corellm.core.scheduler import Limits, Scheduler
from corellm.core.settings import Settings
from corellm.core.workers import Assignment, Workers
from corellm.errors import PluginError
from corellm.layers import Group
from corellm.plugins.context import Services
from corellm.plugins.discovery import PluginSet


class Phases(dict[str, float]):
    """The seconds that each phase of start-up took."""

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self[name] = self.get(name, 0) + time.perf_counter() - began


def start_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    model_class: type,
    plugins: PluginSet,
    plugin_options: dict[str, Any],
    services: Services,
    unknown_ids: Sequence[int],
    workers: Workers,
    phase: Phases,
) -> Engine:
    """The caller closes `workers`, whether or not this succeeds."""
    with phase("download"):
        files = services.weight_files = checkpoint.weight_files()
    with phase("plugins"):
        handlers = Handlers(plugins.build("corellm_request_handler", settings, services))
        processors = plugins.build("corellm_logits_processor", settings, services)
        proposers = plugins.build("corellm_proposer", settings, services)
        if len(proposers) > 1:
            raise PluginError(f"Only one plugin may propose drafts, and {[*proposers]} all do.")
        if proposers and settings.pooling:
            raise ValueError("A pooling model generates nothing, so it cannot use speculation.")
        max_drafts = max((proposer.max_drafts for proposer in proposers.values()), default=0)
        settings = replace(settings, max_drafts=max_drafts)
    with phase("devices"):
        budget, group = MemoryBudget(settings), Group()
        if settings.tensor_parallel_size > 1:
            extending = plugins.implementing("corellm_model_extension")
            owners, weights = plugins.option_owners, Weights(checkpoint.name, files)
            options = {k: v for k, v in plugin_options.items() if owners.get(k) in extending}
            group = workers.start(
                Assignment(settings, model_class, weights, extending, options, services.hub)
            )
        runner = Runner(settings, group, budget)
    with phase("weights"):
        runner.load(
            model_class, files, plugins.build("corellm_model_extension", settings, services)
        )
        sampler = Sampler(settings, runner.slots.tokens, processors, unknown_ids)
        drafting = None
        for name, proposer in proposers.items():
            runtime = Runtime(runner, sampler, plugins, services.hub)
            drafting = Drafting(name, proposer, runtime, settings.vocab_size)
        workers.gather()
    with phase("memory"):
        workers.send(None)
        num_blocks = min([runner.measure(), *workers.gather()])
        workers.send(num_blocks)
    with phase("kernels and graphs"):
        runner.start(num_blocks)
        sampler.warm_up()
        graphs = None
        if runner.target.can_capture_logits and group.size == 1:
            graphs = SamplingGraphs(settings, runner.target, runner.slots, sampler)

    limits = Limits(
        settings.max_num_seqs,
        settings.max_num_batched_tokens,
        settings.chunked_prefill,
        drafting.lookahead if drafting else 0,
        0 if settings.pooling else settings.max_sampled_rows,
        settings.vocab_size,
    )
    cache = KVCache(num_blocks, settings.block_size, settings.prefix_caching)
    scheduler = Scheduler(limits, cache, handlers)
    kind = PoolingEngine if settings.pooling else Engine
    return kind(scheduler, runner, sampler, handlers, drafting, workers, services.commands, graphs)
