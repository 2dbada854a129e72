"""The LoRA adapters that a job's rows may name."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from corellm import compat
from corellm.batch._job.options import Job

if TYPE_CHECKING:
    from corellm.async_llm import AsyncLLM


def named_adapters(job: Job) -> dict[str, str]:
    """The paths in --lora-modules, by name."""
    options = job.plugin_options.get("lora")
    return {module.name: module.path for module in options.modules()} if options else {}


async def load_adapters(
    llm: "AsyncLLM", paths: Mapping[str, str], named: Collection[str]
) -> dict[str, Any]:
    """A fault in a `named` one stops the job. One that only rows point to fails those rows."""
    adapters = {}
    for number, (name, path) in enumerate(paths.items(), 1):
        adapters[name] = compat.resolve("corellm", "LoRARequest")(name, number, path)
        if name in named:
            await llm.add_lora(adapters[name])
    return adapters
