"""The plugin's options and request field, and what becomes of them while it is off."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from corellm.plugins import PluginContext, RequestHandler, RequestView, option, request_field
from corellm_lora._request import LoRARequest

METHODS = ("add_lora", "remove_lora", "list_loras", "pin_lora", "locate_lora")


@dataclass
class Options:
    enable_lora: bool = option(False, "Let requests use LoRA adapters.")
    max_loras: int = option(4, "Adapters on the device, and so in one step.", minimum=1)
    max_lora_rank: int = option(16, "The largest rank that an adapter may have.", minimum=1)
    max_lora_vocab_rows: int = option(
        0,
        "Rows of the embedding, and of the output head, that an adapter may replace. Whole "
        "matrices need the size of the vocabulary.",
        minimum=0,
    )
    max_cpu_loras: int | None = option(
        None, "Adapters in host memory: max_loras or more. By default, twice that.", minimum=1
    )

    def __post_init__(self) -> None:
        host, device = self.max_cpu_loras, self.max_loras
        if host is not None and host < device:
            raise ValueError(
                f"max_cpu_loras={host} is less than max_loras={device}, and every adapter on the "
                "device is in host memory too. Raise the first, or lower the second."
            )


class Module(NamedTuple):
    """One value of --lora-modules."""

    name: str
    path: str
    base_model_name: str | None = None


def _parse_module(text: str) -> Module:
    with suppress(ValueError, TypeError):
        is_json = text.lstrip().startswith("{")
        module = Module(**json.loads(text)) if is_json else Module(*text.split("=", 1))
        if module.name and module.path and all(isinstance(each, str | None) for each in module):
            return module
    raise ValueError(f'--lora-modules takes NAME=PATH or {{"name", "path"}}, got {text!r}.')


@dataclass
class ServerOptions:
    lora_modules: list[str] | None = option(None, "Adapters to serve as models, each NAME=PATH.")
    runtime_lora_dir: str | None = option(
        None, "Add routes that load and unload adapters, from under this folder only."
    )

    def modules(self) -> list[Module]:
        """The values of --lora-modules, for the server and for `run-batch`."""
        found: dict[str, Module] = {}
        for module in map(_parse_module, self.lora_modules or ()):
            if found.setdefault(module.name, module) is not module:
                raise ValueError(f"--lora-modules gives the name {module.name!r} twice.")
        return [*found.values()]


def _chat_template(adapter: Any, download: Any) -> Any:
    from corellm_lora._template import template_of  # It imports torch, which --help must not.

    return template_of(adapter, download)


@dataclass
class Fields:
    lora_request: LoRARequest | None = request_field(
        "The adapter to use, or None for the base model.",
        keyword=True,
        chat_template=_chat_template,
    )


def adapter_of(request: RequestView) -> LoRARequest | None:
    return getattr(request.params, "lora_request", None)


class Refusal(RequestHandler):
    """Stands in without `enable_lora`, so that an adapter is never ignored."""

    def __init__(self, context: PluginContext) -> None:
        for name in METHODS:
            context.add_method(name, _refuse)

    def prepare(self, request: RequestView) -> None:
        if adapter_of(request) is not None:
            _refuse()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "LoRA is off, so a lora_request cannot be used. Start the engine with enable_lora=True "
        "(--enable-lora)."
    )
