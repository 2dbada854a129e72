"""Registers the OPT architecture."""

from collections.abc import Callable

from corellm.plugins import hookimpl


@hookimpl
def corellm_register_models(register: Callable[[str, str], None]) -> None:
    register("OPTForCausalLM", "corellm_opt.model:OPTForCausalLM")
