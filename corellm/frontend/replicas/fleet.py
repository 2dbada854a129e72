"""The replicas' processes: starts them, and starts again those that die."""

import copy
import logging
import threading
from collections.abc import Callable
from functools import partial

import torch

from corellm.config import EngineArgs
from corellm.core.messages import EngineLimits, Update
from corellm.core.settings import choose_device
from corellm.errors import EngineDeadError
from corellm.frontend.engines.base import Poller
from corellm.frontend.engines.calls import DescribeFiles
from corellm.frontend.engines.child import ChildEngine
from corellm.frontend.replicas.ledger import Ledger
from corellm.frontend.replicas.restarts import Restarts

logger = logging.getLogger("corellm")


class Fleet:
    """The lock guards this and the ledger. It also wakes those who wait for a replica."""

    def __init__(
        self,
        args: EngineArgs,
        ledger: Ledger,
        on_updates: Callable[[int, list[Update]], None],
        on_death: Callable[[int, EngineDeadError], None],
    ) -> None:
        self._ledger, self._listeners = ledger, (on_updates, on_death)
        # The caller may change its options later, and a restarted replica must not see that.
        self._options = copy.deepcopy(vars(args), {id(each): each for each in args.plugins or ()})
        self._count, self._ranks = args.data_parallel_size, args._num_ranks
        asked_by = f"data_parallel_size={self._count} with {self._ranks} ranks each"
        self._first_device = choose_device(args.device, self._count * self._ranks, asked_by)
        self._threads = max(1, torch.get_num_threads() // self._count)
        self.lock, self.restarts = threading.Condition(), Restarts()
        self.death: EngineDeadError | None = None
        self._failed_places: set[int] = set()  # where a start has failed since the last one died
        self.replicas = {number: self._spawn(number) for number in range(self._count)}

    def _spawn(self, number: int) -> ChildEngine:
        def started(tickets: list[int]) -> None:
            with self.lock:
                self._ledger.start(number, tickets)

        first, offset = self._first_device, self._ledger.place(number) * self._ranks
        device = f"cuda:{first.index + offset}" if first.type == "cuda" else "cpu"
        own = EngineArgs(**self._options | {"device": device, "data_parallel_size": 1})
        return ChildEngine(own, started, self._threads)

    def _listen_to(self, number: int, replica: ChildEngine) -> object:
        """Wait until a replica is ready, and return what tells its files from any others."""
        replica.wait_until_ready()
        on_updates, on_death = self._listeners
        Poller(replica, partial(on_updates, number), partial(on_death, number))
        return replica.call(DescribeFiles()).result()

    def wait_until_ready(self) -> list[EngineLimits]:
        replicas = dict(self.replicas)
        for number, replica in replicas.items():
            self._files = self._listen_to(number, replica)
        self._context = min(replica.limits.context for replica in replicas.values())
        return [replica.limits for replica in replicas.values()]

    def restart_from(self, revision: str | None) -> None:
        """Hold later replicas to a commit of the model, whatever has been pushed since."""
        self._options["revision"] = revision

    def check(self) -> None:
        if self.death is not None:
            raise EngineDeadError(str(self.death))

    def wait_for_a_replica(self) -> None:
        """The caller holds the lock."""
        self.lock.wait_for(lambda: self._ledger.queues or self.death)
        self.check()

    def stop(self, death: EngineDeadError) -> None:
        with self.lock:
            self.death = self.death or death
            self.lock.notify_all()

    def close(self) -> None:
        with self.lock:
            self.stop(EngineDeadError("The engine was shut down."))
            replicas = list(self.replicas.values())
        for replica in replicas:
            replica.close()

    def restart(self, number: int) -> None:
        """Try until another replica has taken the place of this one, or until none ever can."""
        place = self._ledger.place(number)
        for delay in self.restarts.delays(place):
            if dead := self.replicas.get(number):
                dead.close()
            with self.lock:
                self.replicas.pop(number, None)
                if self.lock.wait_for(lambda: self.death, delay):
                    return
            if self.restarts.obstacle:
                logger.error("Replica %d is not restarted. %s", place, self.restarts.obstacle)
                return
            try:
                self._bring_up(number := number + self._count)
                logger.warning("Replica %d is back.", place)
                return
            except Exception as error:
                if self.death is None:
                    logger.error("Replica %d could not be restarted. %s", place, error)
                with self.lock:
                    if not self._ledger.queues:
                        self._failed_places.add(place)
                    if len(self._failed_places) == self._count:
                        self.stop(EngineDeadError(f"No replica is left, and none starts. {error}"))

    def _bring_up(self, number: int) -> None:
        """Start a replica, and give it requests only once it is equal to the others."""
        with self.lock:
            self.check()
            self.replicas[number] = replica = self._spawn(number)
        if self._listen_to(number, replica) != self._files:
            raise ValueError("The model's files have changed since the engine started.")
        if replica.limits.context < self._context:
            raise ValueError("Too little memory is free for a KV cache as large as before.")
        latest = 0
        while True:
            with self.lock:
                if self.restarts.obstacle:
                    raise ValueError(self.restarts.obstacle)
                if not (missed := self.restarts.calls_after(latest)):
                    self._ledger.add_replica(number)
                    self._failed_places.clear()
                    self.lock.notify_all()
                    return
            latest = missed[-1][0]
            for _, call in missed:  # One may fail as it did the first time, and that is no fault.
                if isinstance(error := replica.call(call).exception(), EngineDeadError):
                    raise error
