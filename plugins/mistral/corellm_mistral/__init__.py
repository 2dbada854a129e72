"""Registers the Mistral architecture."""

from collections.abc import Callable

from corellm.plugins import hookimpl


@hookimpl
def corellm_register_models(register: Callable[[str, str], None]) -> None:
    register("MistralForCausalLM", "corellm_mistral.model:MistralForCausalLM")
