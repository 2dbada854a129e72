"""Chooses the parsers for a chat, and keeps its constraint in step with them."""

import logging
from dataclasses import replace
from typing import Any

from corellm.frontend.frontend import Frontend
from corellm.frontend.prompts import Prompt
from corellm.plugins import ReasoningParser, ToolParser
from corellm.plugins.discovery import PluginSet
from corellm.server.bodies import Chat
from corellm.server.constraints import constraint_of, tool_choice_of
from corellm.server.detection import detect
from corellm.server.errors import ApiError
from corellm.server.options import ServerOptions
from corellm.server.replies import Reply
from corellm.server.service import Service
from corellm.text.chat import ChatFormat
from corellm.text.tokenizer import Tokenizer

logger = logging.getLogger("corellm")


class Parsers:
    """The parsers that the options name, and those that stand in where they name none."""

    def __init__(self, options: ServerOptions, plugins: PluginSet) -> None:
        self._for_tools = plugins.parsers_of(ToolParser)
        self._for_thoughts = plugins.parsers_of(ReasoningParser)
        tools, thoughts = options.tool_call_parser, options.reasoning_parser
        self._is_auto, self._never = tools == "auto", thoughts == "none"
        self._named = None if thoughts in ("auto", "none") else thoughts
        _check("--tool-call-parser", tools, [*self._for_tools, "auto"])
        _check("--reasoning-parser", self._named, [*self._for_thoughts])
        self._template: Any = None
        """The one that `auto` chose for."""
        # A required call needs no knowledge of the model: the grammar holds it to bare JSON.
        self._choose(tools or "llama3_json")

    def _choose(self, name: str) -> None:
        self.tools: Any = self._for_tools.get(name)
        family = (self.tools or ToolParser).reasoning
        own = self._for_thoughts.get(family)
        self._reasoning = self._for_thoughts[self._named] if self._named else own
        is_needed = own is not None and own.frames_replies
        if is_needed and (self._never or self._reasoning is not own):
            raise ValueError(f"The tool parser {name!r} needs --reasoning-parser {family}.")
        self.is_named = self._named is not None or is_needed

    def settle(self, frontend: Frontend) -> None:
        """Choose for `auto`, now that there is a chat template."""
        if self._is_auto:
            tokenizer = frontend.inputs.tokenizer("--tool-call-parser auto")
            self._template = frontend.chat_template
            self._choose(name := detect(self._for_tools, tokenizer, self._template))
            logger.info("The chat template writes tool calls for the parser %s.", name)

    def check_template(self, tokenizer: Tokenizer, template: Any) -> None:
        """Refuse an adapter's template, if `auto` would choose another parser for it."""
        if not self._is_auto or template == self._template:
            return
        if self._for_tools[name := detect(self._for_tools, tokenizer, template)] is not self.tools:
            raise ValueError(
                f"This model's chat template writes tool calls for the parser {name!r}, and the "
                "base model's does not. Serve it with that --tool-call-parser."
            )

    def reasoning(self, alone: bool) -> Any:
        """With `alone`, `content` must hold only the answer, even if the model thinks first."""
        return self._reasoning if self.is_named or (alone and not self._never) else None


def _check(flag: str, name: str | None, known: list[str]) -> None:
    if name is not None and name not in known:
        raise ValueError(f"Unknown {flag} {name!r}. Known: {', '.join(known) or 'none'}.")


class Parsing:
    """How one chat's replies are constrained and read."""

    def __init__(self, service: Service, parsers: Parsers, body: Chat) -> None:
        self._parsers, self._tokenizer = parsers, service.frontend.inputs.tokenizer("chat")
        constraint = constraint_of(body)
        self._tools = tools = tool_choice_of(body, constraint)
        if tools is not None:
            if parsers.tools is None:
                message = "Tool calls need the plugin 'parsers', which is not in use."
                raise ApiError(400, message, "tools")
            if not (tools.required or service.options.enable_auto_tool_choice):
                needed = "--enable-auto-tool-choice and --tool-call-parser"
                raise ApiError(400, f"tool_choice 'auto' needs {needed}.", "tool_choice")
            constraint |= parsers.tools(tools).constraint() or {}
        self.settings: dict[str, Any] = {"structured_outputs": constraint} if constraint else {}
        """What the request's SamplingParams need."""

        reasoning = parsers.reasoning(alone=bool(constraint) or not body.include_reasoning)
        self._reasoning = reasoning
        markers = parsers.tools.markers if tools else ()
        if self._tokenizer.any_special(markers + (reasoning.markers if reasoning else ())):
            if body.skip_special_tokens:
                cause = "This model marks thoughts or calls with special tokens, so none is skipped"
                message = f"{cause}. Leave skip_special_tokens out."
                raise ApiError(400, message, "skip_special_tokens")
            self.settings["skip_special_tokens"] = False

    def begin(self, prompt: Prompt, constraint: dict[str, Any] | None) -> None:
        """Take the prompt, and tell the request's `constraint` where the answer will start."""
        assert prompt.chat is not None
        self._prompt, form, prompt.reasoning = prompt, prompt.chat.format, self._reasoning
        if self._tools:
            self._parsers.check_template(self._tokenizer, form.template)
        if self._reasoning and constraint:
            parser = self._reasoning(prompt.text)
            whole = parser.frame(self._thought_settings(parser, form) | constraint)
            constraint.clear()
            constraint.update(whole)

    def _thought_settings(self, parser: ReasoningParser, form: ChatFormat) -> dict[str, Any]:
        tokenizer = self._tokenizer
        start, template = parser.begin(self._prompt.turn), form.source(tokenizer)
        thinks = self._parsers.is_named or any(
            tag in template or tag in tokenizer.added.texts for tag in parser.markers
        )
        if start is None or (start == "either" and not thinks):
            return {}
        settings: dict[str, Any] = {"reply_start": start, "thought_tags": parser.tags}
        if self._tools and self._parsers.tools.call_start and start != "answer":
            one_call = replace(self._tools, required=True, parallel=False)
            rules = self._parsers.tools(one_call).constraint() or {}
            settings["thought_call"] = rules.get("structural_tag")
        return settings

    def new_reply(self) -> Reply:
        tools = self._parsers.tools(self._tools) if self._tools else None
        return Reply(self._prompt.reasoning_parser(), tools)
