"""Adapters under `corellm serve`: the flags that name them, and the routes that change the set."""

from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from corellm.plugins import ServerContext
from corellm_lora._served import Entry, Served


class UnloadAdapter(BaseModel):
    model_config = ConfigDict(extra="forbid")
    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapter(UnloadAdapter):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


def add_routes(router: APIRouter, server: ServerContext) -> None:
    served, modules = Served(server), server.options.modules()
    server.serve_models(served.models, check=served.check, describe=served.describe)

    async def load_modules() -> None:
        for module in modules:
            # A Hugging Face id becomes one commit's folder, so a later push changes no answer.
            folder = Path(await server.llm.locate_lora(module.path))
            await served.load(module.name, Entry(folder, parent=module.base_model_name))

    server.on_start(load_modules)
    if server.options.runtime_lora_dir is None:
        return
    root = Path(server.options.runtime_lora_dir).expanduser().resolve()
    if not server.options.runtime_lora_dir or not root.is_dir():
        raise ValueError(f"--runtime-lora-dir {server.options.runtime_lora_dir!r} is not a folder.")

    @router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_adapter(body: LoadAdapter, request: Request) -> str:
        entry = _inside(root, body.lora_path, server.caller(request).key_index)
        await served.load(body.lora_name, entry, body.load_inplace)
        return f"Loaded the adapter {body.lora_name!r}."

    @router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_adapter(body: UnloadAdapter, request: Request) -> str:
        await served.unload(body.lora_name, server.caller(request).key_index)
        return f"Unloaded the adapter {body.lora_name!r}."


def _inside(root: Path, given: str, owner: int) -> Entry:
    """An entry for a folder, which like its files must lie under `root`, links followed."""
    entry = Entry(root / given, root, owner)
    with suppress(ValueError, OSError):
        if Path(entry.look().folder).is_dir():
            return entry
    # One answer for all cases, so that it tells nothing of what lies outside.
    raise ValueError(f"{given!r:.200} is not a folder inside this server's --runtime-lora-dir.")
