"""The program of every tensor-parallel rank but the first."""

import os
from multiprocessing.connection import Connection

import torch

from corellm.core.memory import MemoryBudget
from corellm.core.processes import portable
from corellm.core.runner import Runner
from corellm.errors import EngineDeadError
from corellm.layers.parallel import Group, connect
from corellm.plugins.context import Services
from corellm.plugins.discovery import PluginSet


def _serve(connection: Connection) -> None:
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
            if settings.pooling:
                runner.pool(work)
                continue
            logits, _ = runner.forward(work)
            if logits is not None:
                runner.accept(work, logits, None)
            if work.next_drafts:
                runner.store_drafts(work, None)


def main(connection: Connection) -> None:
    try:
        _serve(connection)
    except Exception as error:
        connection.send(portable(error, EngineDeadError))
    finally:
        os._exit(1)  # at once: tearing down a group can wait on ranks that are gone
