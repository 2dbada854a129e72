"""Chooses the kind of engine for some options, and starts it."""

import copy
import sys
from contextlib import nullcontext

import torch

from corellm._interpreter import rare_collections
from corellm.cluster.external import Job, is_follower, serve_and_exit_if_follower
from corellm.config import EngineArgs
from corellm.frontend.engines.base import Engine
from corellm.frontend.engines.child import ChildEngine
from corellm.frontend.engines.in_process import InProcessEngine
from corellm.frontend.engines.lockstep import FollowerEngine, LeaderEngine
from corellm.frontend.engines.threaded import ThreadedEngine
from corellm.frontend.replicas.engine import ReplicatedEngine
from corellm.frontend.setup import ModelSetup, load_setup
from corellm.kernels import gpu


@rare_collections()
def start_for_one_thread(args: EngineArgs) -> tuple[ModelSetup, Engine]:
    """For `LLM`, which polls the engine itself."""
    args = copy.copy(args)
    if args.capture_at_start is None:
        # A script needs only some of the graphs, so it starts sooner without the rest. But an
        # engine that sleeps shares the GPU with a trainer, whose threads could spoil a capture.
        args.capture_at_start = args.enable_sleep_mode
    if args.data_parallel_size > 1:
        return _start_children(args)
    if args.distributed_executor_backend == "external_launcher" and args._num_ranks == 1:
        # Each of the launcher's processes gets an engine of its own.
        args.distributed_executor_backend = "mp"
        args.device = str(Job.read(None).device(args.device))
    is_on_one_gpu = args._num_ranks == 1 and args.device != "cpu" and torch.cuda.is_available()
    with gpu.preparing_triton() if is_on_one_gpu else nullcontext():
        setup = load_setup(args)
    if args.distributed_executor_backend != "external_launcher":
        return setup, InProcessEngine(setup)
    return setup, FollowerEngine(args) if is_follower(args) else LeaderEngine(setup)


@rare_collections()
def start_for_threads(args: EngineArgs, separate_process: bool) -> tuple[ModelSetup, Engine]:
    """For `AsyncLLM`, which uses the engine from several threads."""
    args._check()
    serve_and_exit_if_follower(args)
    if separate_process or args.data_parallel_size > 1:
        return _start_children(args)
    setup = load_setup(args)
    return setup, ThreadedEngine(InProcessEngine(setup))


def _start_children(args: EngineArgs) -> tuple[ModelSetup, Engine]:
    backend, ray = args.distributed_executor_backend, sys.modules.get("ray")
    if backend == "ray" and ray and ray.is_initialized():
        raise ValueError(
            "A separate process cannot use this one's Ray connection and placement group. "
            "Leave separate_process out."
        )
    # The tokenizer loads while the children do, unless a failure would leave other ranks waiting.
    setup = load_setup(args) if backend == "external_launcher" else None
    engine = ReplicatedEngine(args) if args.data_parallel_size > 1 else ChildEngine(args)
    try:
        setup = setup or ModelSetup(args)
        if isinstance(engine, ReplicatedEngine):
            engine.restart_from(setup.checkpoint.revision)
        engine.wait_until_ready()
    except BaseException:
        engine.close()
        raise
    return setup, engine
