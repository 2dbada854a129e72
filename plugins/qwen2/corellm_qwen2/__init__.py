"""Registers the architecture of Qwen2 and Qwen2.5."""

from collections.abc import Callable

from corellm.plugins import hookimpl


@hookimpl
def corellm_register_models(register: Callable[[str, str], None]) -> None:
    register("Qwen2ForCausalLM", "corellm_qwen2.model:Qwen2ForCausalLM")
