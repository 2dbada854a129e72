"""Registers the Qwen3 architecture."""

from collections.abc import Callable

from corellm.plugins import hookimpl


@hookimpl
def corellm_register_models(register: Callable[[str, str], None]) -> None:
    register("Qwen3ForCausalLM", "corellm_qwen3.model:Qwen3ForCausalLM")
