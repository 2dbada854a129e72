"""Registers the GPT-2 architecture."""

from collections.abc import Callable

from corellm.plugins import hookimpl


@hookimpl
def corellm_register_models(register: Callable[[str, str], None]) -> None:
    register("GPT2LMHeadModel", "corellm_gpt2.model:GPT2LMHeadModel")
