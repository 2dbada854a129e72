"""What each engine asks of the cluster."""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray

from corellm.batch.ray import _config
from corellm.batch.ray._config import EngineProcessorConfig

logger = logging.getLogger("corellm")

# An actor that holds whole CPUs for good can leave none for the tasks that feed it. A sliver keeps
# it off nodes that offer no CPU at all, such as a head node.
_SLIVER = 0.01


@dataclass
class Placement:
    bundles: list[dict[str, float]]
    threads: int | None
    """For an engine that computes on CPUs which it has not reserved."""

    def on_one_actor(self) -> dict[str, Any]:
        """The keywords of `map_batches` for an actor that holds every rank's resources."""
        total: Counter[str] = Counter()
        for bundle in self.bundles:
            total.update(bundle)
        named = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
        options: dict[str, Any] = {key: total.pop(name, None) for key, name in named.items()}
        return options | {"num_cpus": options["num_cpus"] or 0, "resources": dict(total) or None}


def place(config: EngineProcessorConfig) -> Placement:
    ranks, threads = _config.ranks(config), None
    if (bundles := _config.bundles(config)) is None:
        if _wants_gpus(config):
            bundles = [{"GPU": 1, "CPU": _SLIVER} for _ in range(ranks)]
        else:
            cpus = _SLIVER if _config.uses_group(config) else few_cpus()
            bundles, threads = [{"CPU": cpus} for _ in range(ranks)], _threads(config)
    if config.accelerator_type:
        for bundle in bundles:
            bundle[f"accelerator_type:{config.accelerator_type}"] = 0.001
    return Placement(bundles, threads)


def few_cpus() -> float:
    """So little that a task with one CPU still fits beside it."""
    return _SLIVER if max(_node_cpus()) > 1 else 0


def _node_cpus() -> list[float]:
    return [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]


def _wants_gpus(config: EngineProcessorConfig) -> bool:
    device = _config.engine_args(config).device
    if device != "auto":
        return device != "cpu"
    if config.accelerator_type or ray.cluster_resources().get("GPU"):
        return True
    logger.warning(
        "The cluster has no GPU, so the engines run on CPUs. If it starts GPU nodes on demand, "
        "set device='cuda' in engine_kwargs."
    )
    return False


def _threads(config: EngineProcessorConfig) -> int | None:
    if "OMP_NUM_THREADS" in {*os.environ, *(config.runtime_env or {}).get("env_vars", ())}:
        return None
    cpus, (_, engines) = _node_cpus(), _config.pool_size("concurrency", config.concurrency)
    return max(1, int(min(max(cpus), sum(cpus) / engines)))
