"""Serves many LoRA adapters beside the base model. docs/lora.md explains how."""

from typing import Any

from corellm.plugins import ModelExtension, PluginContext, RequestHandler, ServerContext, hookimpl
from corellm_lora._options import Fields, Options, Refusal, ServerOptions
from corellm_lora._request import LoRARequest

__all__ = ["LoRARequest"]


@hookimpl
def corellm_engine_options() -> type:
    return Options


@hookimpl
def corellm_request_fields() -> type:
    return Fields


@hookimpl
def corellm_request_handler(context: PluginContext) -> RequestHandler:
    if not context.options.enable_lora:
        return Refusal(context)
    from corellm_lora._handler import Handler  # this loads peft, which takes seconds

    return Handler(context)


@hookimpl
def corellm_model_extension(context: PluginContext) -> ModelExtension | None:
    if not context.options.enable_lora:
        return None
    from corellm_lora._extension import Extension

    return context.shared(Extension)


@hookimpl
def corellm_server_options() -> type:
    return ServerOptions


@hookimpl
def corellm_routes(router: Any, server: ServerContext) -> None:
    options = server.options
    if options is None or (not options.lora_modules and options.runtime_lora_dir is None):
        return
    if not server.engine_options.enable_lora:
        raise ValueError("--lora-modules and --runtime-lora-dir need --enable-lora.")
    from corellm_lora._routes import add_routes

    add_routes(router, server)
