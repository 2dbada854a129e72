"""Ranks that torchrun, mpirun or srun has started, all running the same program."""

import ipaddress
import itertools
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from corellm.cluster.network import Invitation, NetworkLauncher, host_store, join_store
from corellm.config import EngineArgs
from corellm.core import worker
from corellm.core.launcher import Seat
from corellm.core.settings import choose_device
from corellm.errors import EngineDeadError

# Each launcher's names for the rank, the number of ranks, and both again within a machine.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)
_engines = itertools.count()  # every rank builds the same engines, in the same order


@dataclass(frozen=True)
class Job:
    """This process's place among those that the launcher started."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @staticmethod
    def read(size: int) -> "Job":
        names = next((n for n in _VARIABLES if n[0] in os.environ and n[1] in os.environ), None)
        if names is None:
            raise ValueError(
                "distributed_executor_backend='external_launcher' is for a program that torchrun, "
                "mpirun or srun has started, and RANK and WORLD_SIZE are not set."
            )
        pairs = zip(names, (0, 0, os.environ.get("SLURM_LOCALID", 0), 1), strict=True)
        job = Job(*(int(os.environ.get(name, default)) for name, default in pairs))
        if job.size != size:
            raise ValueError(
                f"The launcher started {job.size} processes, and tensor_parallel_size is {size}. "
                "They must be equal."
            )
        return job

    @property
    def threads(self) -> int:
        is_own = "OMP_NUM_THREADS" in os.environ  # then it is meant for each process
        return max(1, torch.get_num_threads() // (1 if is_own else self.local_size))

    def device(self, name: str) -> torch.device:
        """One GPU for each rank of a machine, unless the launcher shows each rank only its own."""
        is_sole = torch.cuda.device_count() == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
        if name not in ("auto", "cuda") or not torch.cuda.is_available() or is_sole:
            return choose_device(name, 1)
        return choose_device(f"cuda:{self.local_rank}", 1, f"Local rank {self.local_rank}")

    def leader_address(self) -> str:
        name = os.environ.get("MASTER_ADDR")
        if self.local_size == self.size:
            return "127.0.0.1"
        if not name:
            raise ValueError("Set MASTER_ADDR to the address of rank 0's machine, on every rank.")
        try:
            address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
        except OSError as error:
            raise ValueError(f"MASTER_ADDR={name} has no address: {error}") from None
        if ipaddress.ip_address(address).is_loopback and name not in (address, "localhost"):
            raise ValueError(
                f"MASTER_ADDR={name} means {address} here, which other machines cannot reach. "
                "Give the address in numbers."
            )
        return address

    def notice_board(self) -> tuple[dist.Store, str]:
        """Where rank 0 leaves the invitation to this program's next engine."""
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return _store(self), f"corellm/{attempt}/{next(_engines)}"


@cache
def _store(job: Job) -> dist.Store:
    port = int(os.environ.get("MASTER_PORT", "29500"))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun hosts one
        return join_store(os.environ["MASTER_ADDR"], port)
    if job.rank > 0 or (dist.is_initialized() and "MASTER_PORT" in os.environ):
        return join_store(job.leader_address(), port)
    try:
        return host_store(job.leader_address(), port)
    except ValueError as error:
        raise ValueError(f"{error}. Check MASTER_ADDR and MASTER_PORT.") from None


class ExternalLauncher(NetworkLauncher):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._job = Job.read(size)
        self.address, self.threads = self._job.leader_address(), self._job.threads

    def device(self, name: str) -> torch.device:
        return self._job.device(name)

    def invite(self, invitation: Invitation) -> None:
        store, key = self._job.notice_board()
        store.set(key, json.dumps(asdict(invitation)))


def is_follower(args: EngineArgs) -> bool:
    is_external = args.distributed_executor_backend == "external_launcher"
    return is_external and Job.read(args.tensor_parallel_size).rank > 0


def join(args: EngineArgs) -> tuple[Connection, Seat]:
    """Wait for rank 0 to build its engine, and connect to that."""
    job = Job.read(args.tensor_parallel_size)
    device = job.device(args.device)
    try:
        store, key = job.notice_board()
        invitation = Invitation(**json.loads(store.get(key)))
    except dist.DistError as error:
        raise EngineDeadError(
            f"Rank {job.rank} got no word from rank 0. Check MASTER_ADDR and MASTER_PORT, or "
            f"raise CORELLM_JOIN_TIMEOUT. Cause: {error}"
        ) from None
    connection, address = invitation.accept(job.rank)
    return connection, Seat(device.index, job.threads, address, is_remote=True)


def serve_and_exit_if_follower(args: EngineArgs) -> None:
    """For programs that take their requests on rank 0 alone. Only that rank returns."""
    if not is_follower(args):
        return
    connection, seat = join(args)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 gets these too, and may drain
            signal.signal(number, signal.SIG_IGN)
    if failure := worker.serve(connection, seat):
        print(f"corellm: {failure}", file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(1 if failure else 0)  # the rest of the program, clean-up included, is rank 0's
