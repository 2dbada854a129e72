"""Renders a conversation with a chat template."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corellm._options import check_value
from corellm.text.tokenizer import Tokenizer

_RESERVED = {
    "tokenize",
    "chat_template",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
}


def load_template(template: str | None) -> str | None:
    """`template` is Jinja source, or the path of a file with some."""
    if template is None or "{{" in template or "{%" in template:
        return template
    if not os.path.isfile(template):
        raise ValueError(f"chat_template {template!r:.100} is neither Jinja source nor a file.")
    data = Path(template).read_bytes()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"chat_template {template!r} must be saved as UTF-8: {error}.") from None


def _spell_call(name: str, arguments: str) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}'


@dataclass(frozen=True)
class ChatFormat:
    template: str | None = None
    tools: Sequence[Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    spell_call: Callable[[str, str], str] = _spell_call

    def render(self, tokenizer: Tokenizer, messages: Any) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError(
                f"A conversation is a non-empty list of messages, got {messages!r:.100}."
            )
        if self.template is None and not tokenizer.hf.chat_template:
            raise ValueError(
                "The model has no chat template. Pass chat_template=..., or use generate."
            )
        if reserved := _RESERVED.intersection(self.template_kwargs or ()):
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}.")
        conversation = [_plain(index, message) for index, message in enumerate(messages)]
        source = tokenizer.hf.get_chat_template(self.template, self.tools)
        if "tool_calls" not in source:
            conversation = [self._with_calls_as_text(message) for message in conversation]
        if self.tools and "tools" not in source:
            conversation = self._with_tools_described(conversation)
        try:
            return tokenizer.hf.apply_chat_template(
                conversation,
                tokenize=False,
                chat_template=self.template,
                tools=self.tools,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
                **self.template_kwargs or {},
            )
        except Exception as error:
            raise ValueError(f"The chat template failed: {error}") from error

    def _with_calls_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [self.spell_call(f["name"], json.dumps(f["arguments"])) for f in functions]
        return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    def _with_tools_described(self, conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A template that never reads `tools` would hide them, so a system message lists them."""
        try:
            listed = [json.dumps(tool, ensure_ascii=False) for tool in self.tools or ()]
        except TypeError as error:
            raise ValueError(f"tools must hold JSON descriptions: {error}.") from None
        example = self.spell_call("NAME", '{"ARGUMENT": "VALUE"}')
        text = "\n".join(["You may call these tools:", *listed, "To call one, write:", example])
        first, *rest = conversation
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        return [{"role": "system", "content": text}, *conversation]


def _plain(index: int, message: Any) -> dict[str, Any]:
    """An OpenAI message as templates expect it: content as one string, arguments as a dict."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"Message {index} must be a dict with a 'role', got {message!r:.100}.")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "\n".join(_text(index, part) for part in content)
    elif content is None and (message.get("tool_calls") or message["role"] == "assistant"):
        content = ""
    elif not isinstance(content, str):
        raise ValueError(f"Message {index} needs 'content': text, or a list of text parts.")
    plain = {**message, "content": content}
    if calls := message.get("tool_calls"):
        check_value(f"Message {index}'s tool_calls", calls, list)
        plain["tool_calls"] = [_parsed_call(index, call) for call in calls]
    return plain


def _text(index: int, part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    is_text = isinstance(part, Mapping) and kind in ("text", "input_text", "output_text")
    if not is_text or not isinstance(part.get("text"), str):
        raise ValueError(
            f"Message {index} has a {kind!r} part with no text. Image, audio and video input is "
            "not supported."
        )
    return part["text"]


def _parsed_call(index: int, call: Any) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"Message {index} has a tool call with no function name.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(
            f"Message {index} has tool arguments that are not JSON: {error}."
        ) from None
    return {**call, "function": {**function, "arguments": arguments}}
