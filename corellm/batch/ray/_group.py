"""An engine whose ranks are actors, in a placement group of its own.

Ray Data's actor only makes the group and passes batches to a host inside it. The engine finds the
group there, as its current one. Ray keeps a group until the whole job ends, so the host removes
it once Ray Data's actor has gone, however that went. It is detached so as to live that long.
"""

import threading
import time
from typing import Any

import ray
from ray.exceptions import ObjectLostError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from corellm.batch.ray._config import EngineProcessorConfig
from corellm.batch.ray._engine import EngineActor
from corellm.batch.ray._placement import Placement
from corellm.batch.ray._rows import Batch

_TOKEN_BYTES = 2**18  # a smaller object is copied to its readers, and then outlives its owner


class GroupActor:
    def __init__(self, config: EngineProcessorConfig, placement: Placement) -> None:
        strategy = (config.placement_group_config or {}).get("strategy") or "PACK"
        group = placement_group(placement.bundles, strategy)
        # The host is rank 0, so it takes its share of a bundle. The engine places the rest.
        gpus = [min(1, bundle.get("GPU", 0)) for bundle in placement.bundles]
        home = next((index for index, share in enumerate(gpus) if share), 0)
        try:
            self._token = ray.put(bytes(_TOKEN_BYTES))
            host = ray.remote(_Host).options(
                num_cpus=placement.bundles[home].get("CPU", 0),
                num_gpus=gpus[home],
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, home, True),
                lifetime="detached",
                max_restarts=-1,
                max_task_retries=-1,
            )
            self._host = host.remote(config, placement.threads, group, [self._token])
            ray.get(self._host.ready.remote())
        except BaseException:
            remove_placement_group(group)
            raise

    async def __call__(self, batch: Batch) -> Batch:
        return await self._host.run.remote(batch)


class _Host:
    def __init__(
        self,
        config: EngineProcessorConfig,
        threads: int | None,
        group: PlacementGroup,
        tokens: list[Any],
    ) -> None:
        threading.Thread(target=_remove_after, args=(tokens[0], group), daemon=True).start()
        self._engine = EngineActor(config, threads)

    async def ready(self) -> None:
        pass

    async def run(self, batch: Batch) -> Batch:
        return await self._engine(batch)


def _remove_after(token: Any, group: PlacementGroup) -> None:
    """Wait until the token's owner has gone. Removing the group ends every actor in it."""
    try:
        while True:
            ray.get(token)
            time.sleep(1)
    except ObjectLostError:
        remove_placement_group(group)
