"""What a job is asked to do."""

from dataclasses import dataclass
from typing import Any, Literal

from corellm._options import option
from corellm.config import EngineArgs
from corellm.plugins.discovery import PluginSet
from corellm.server.options import ServerOptions

Format = Literal["jsonl", "csv", "tsv", "parquet"]


@dataclass
class FileOptions:
    input_file: str | None = option(None, "OpenAI batch lines, or a table.", flag="-i")
    output_file: str | None = option(None, "A .jsonl, .csv, .tsv or .parquet file.", flag="-o")
    input_format: Format | None = option(None, "By default, the content and the name tell.")
    encoding: str | None = option(None, "The input's, if it is not UTF-8, UTF-16 or UTF-32.")
    retry_failed: bool = option(False, "Run the rows that failed before again.")
    overwrite: bool = option(False, "Start afresh, and replace an output that exists.")
    progress: bool = option(True, "Show a progress bar.")


@dataclass
class TableOptions:
    prompt_column: str | None = option(None, "By default prompt, or else messages, or else text.")
    template: str | None = option(None, "The prompt, with {column} for a row's value.")
    template_file: str | None = option(None, "A file that holds the template.")
    chat: bool = option(False, "Send each prompt as a user's message.")
    system_prompt: str | None = option(None, "A system message for every row. Implies --chat.")
    chat_template_kwargs: dict[str, Any] | None = option(
        None, 'Variables of the chat template, such as {"enable_thinking": false}. Implies --chat.'
    )
    schema: str | None = option(None, "A file with a JSON schema that every answer must match.")
    truncate_prompt_tokens: int | None = option(
        None, "Cut each prompt to this many tokens. -1 keeps what fits."
    )
    adapter_column: str | None = option(
        None, "The column that names each row's LoRA adapter. Implies --enable-lora."
    )


@dataclass
class Job:
    files: FileOptions
    table: TableOptions
    sampling: dict[str, Any]
    """The sampling flags that were given."""
    engine: EngineArgs
    server: ServerOptions
    plugins: PluginSet
    plugin_options: dict[str, Any]
    """Each plugin's server options, by the plugin's name."""


def changed(options: Any) -> dict[str, Any]:
    """The fields of a dataclass instance that are not at their defaults."""
    values = {name: getattr(options, name) for name in options.__dataclass_fields__}
    return {name: v for name, v in values.items() if v != getattr(type(options), name, None)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse(given: dict[str, Any], reason: str) -> None:
    if given:
        raise ValueError(f"{', '.join(map(flag, given))} cannot be used: {reason}.")
