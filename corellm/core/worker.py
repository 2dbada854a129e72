"""The program of every rank but the first: `python -m corellm.core.worker SOCKET PARENT_PID`."""

import os
import sys
import threading
import time
from multiprocessing.connection import Connection


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _serve(connection: Connection) -> None:
    # These take seconds, and the parent may die meanwhile, so they come after the watch begins.
    import torch

    from corellm.core.memory import MemoryBudget
    from corellm.core.runner import Runner
    from corellm.layers.parallel import Group, connect
    from corellm.plugins.context import Services
    from corellm.plugins.discovery import PluginSet

    assignment, rendezvous, threads = connection.recv()
    settings = assignment.settings
    torch.set_num_threads(threads)
    if settings.device.type == "cuda":
        torch.cuda.set_device(settings.device)
    plugins = PluginSet(discover=False)
    for name, plugin in assignment.plugins.items():
        plugins.add(name, plugin)
    plugins.configure(assignment.plugin_options)
    connection.send(None)

    rank, size = settings.rank, settings.tensor_parallel_size
    group = Group(rank, size, connect(rendezvous, rank, size, settings.device))
    with torch.no_grad():
        runner = Runner(settings, group, MemoryBudget(settings))
        services = Services(assignment.hub, weight_files=assignment.files)
        extensions = plugins.build("corellm_model_extension", settings, services)
        runner.load(assignment.model_class, assignment.files, extensions)
        connection.send(None)
        connection.recv()  # every rank has loaded, so collectives may begin
        connection.send(runner.measure())
        runner.start(connection.recv())
        while True:
            work = connection.recv()
            logits, _ = runner.forward(work)
            if logits is not None:
                runner.accept(work, logits, None)
            if work.next_drafts:
                runner.store_drafts(work, None)


def main() -> None:
    threading.Thread(target=_exit_with, args=[int(sys.argv[2])], daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    try:
        _serve(connection)
    except Exception as error:
        from corellm import errors

        known = type(error).__name__ in [*errors.__all__, "ValueError"]
        message = str(error) if known else f"{type(error).__name__}: {error}"
        connection.send((type(error) if known else errors.EngineDeadError)(message))
    finally:
        os._exit(1)  # at once: tearing down a group can wait on ranks that are gone


if __name__ == "__main__":
    main()
