"""Offline generation, in the caller's process."""

import itertools
import numbers
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, Self

from corellm._options import check_value
from corellm.config import EngineArgs
from corellm.core.request import Request
from corellm.frontend.assets import Assets
from corellm.frontend.front import Front
from corellm.frontend.host import EngineHost
from corellm.frontend.intake import Prompt
from corellm.frontend.progress import Progress, interrupts_between_steps
from corellm.frontend.results import Result
from corellm.inputs import PromptType
from corellm.metrics import Metric
from corellm.outputs import RequestOutput
from corellm.sampling_params import RequestOutputKind, SamplingParams
from corellm.text.chat import ChatFormat, load_template

__all__ = ["LLM"]

Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model, ready to generate. `options` are the fields of EngineArgs, and the plugins' own."""

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        assets = Assets(EngineArgs(model, tokenizer=tokenizer, **options))
        self._host = EngineHost(assets)
        self._front = Front(assets, self._host.facts)
        self._finalizer = weakref.finalize(self, self._host.close)
        self._lock = threading.Lock()
        self._user: threading.Thread | None = None
        self._numbers = itertools.count()

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType] | None = None,
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """Complete each prompt, and return the results in the same order.

        If any request is bad, a ValueError names its position, and none of them runs.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise ValueError("Give either prompts or prompt_token_ids.")
        batch = _as_batch(prompt_token_ids if prompts is None else prompts)
        keywords = self._front.intake.check_keywords(keywords, _GENERATE_KEYWORDS)
        return self._run(batch, self._front.intake.read, sampling_params, keywords, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        chat_template: str | None = None,
        chat_template_content_format: Literal["auto", "string"] = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list. Unless set, `max_tokens` is the context's."""
        check_value("messages", messages, list)
        check_value("tools", tools, list | None)
        check_value("chat_template", chat_template, str | None)
        check_value("chat_template_kwargs", chat_template_kwargs, dict | None)
        formats = Literal["auto", "string"]
        check_value("chat_template_content_format", chat_template_content_format, formats)
        keywords = self._front.intake.check_keywords(keywords, _CHAT_KEYWORDS)
        template = load_template(chat_template) or self._front.chat_template
        prompting = add_generation_prompt and not continue_final_message
        form = ChatFormat(template, tools, prompting, continue_final_message, chat_template_kwargs)
        read = partial(self._front.read_chat, form)
        many = bool(messages) and isinstance(messages[0], list | tuple)
        return self._run(
            messages if many else [messages], read, sampling_params, keywords, use_tqdm
        )

    def _run(
        self,
        batch: Sequence[Any],
        read: Callable[[Any], Prompt],
        sampling_params: Params,
        keywords: dict[str, Any],
        use_tqdm: bool | Callable[..., Any],
    ) -> list[RequestOutput]:
        params = _one_each("sampling_params", sampling_params, len(batch))
        columns = {name: _one_each(name, value, len(batch)) for name, value in keywords.items()}
        host, final = self._host, RequestOutputKind.FINAL_ONLY
        results: list[Result] = []
        requests: list[Request] = []
        with self._turn():
            host.check_workers()
            try:
                for position, item in enumerate(batch):
                    own = {k: v[position] for k, v in columns.items() if v[position] is not None}
                    name, seed = str(next(self._numbers)), self._front.intake.next_seed()
                    result, new = self._front.open(
                        name, read(item), params[position], own, seed, final
                    )
                    requests += host.prepare(new)
                    results.append(result)
            except BaseException as error:
                host.discard(requests)
                if isinstance(error, ValueError):
                    raise _at_position(len(results), error) from error.__cause__
                raise
            self._drive(results, requests, Progress(len(results), use_tqdm))
        return [output for result in results if (output := result.take()) is not None]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._user is threading.current_thread():
            raise RuntimeError("An LLM cannot be called from inside one of its own calls.")
        with self._lock:
            self._user = threading.current_thread()
            try:
                yield
            finally:
                self._user = None

    def _drive(self, results: list[Result], requests: list[Request], progress: Progress) -> None:
        host = self._host
        running = {sequence: result for result in results for sequence in result.unfinished}
        checkers = {request.id: host.checkers(request) for request in requests}
        with interrupts_between_steps() as allow_interrupt:
            try:
                host.add(requests)
                requests.clear()  # so that each is freed as it ends
                while running:
                    allow_interrupt()
                    ended, finished = [], 0
                    for update in host.step():
                        result = running[update.id]
                        progress.output_tokens += len(update.token_ids)
                        if result.first_token_at is None:
                            progress.input_tokens += len(result.prompt.token_ids)
                        if result.add(update):
                            ended.append(update.id)
                            whole = result.ended[update.id]
                            result.settle(
                                update.id, host.check(checkers[update.id], result.params, whole)
                            )
                            finished += not running.pop(update.id).unfinished
                    if ended:
                        host.abort(ended)  # the engine knows nothing of stop strings
                    progress.update(finished)
            finally:
                host.abort(running)
                progress.close()

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer."""
        return self._front.intake.tokenizer("get_tokenizer").hf

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings that the model's generation config gives a request that makes none."""
        return SamplingParams(**self._front.intake.defaults)

    def get_metrics(self) -> list[Metric]:
        return [*self._host.metrics(), *self._front.stats.collect()]

    def reset_prefix_cache(self) -> bool:
        with self._turn():
            self._host.engine.scheduler.cache.forget()
        return True

    def close(self) -> None:
        """Give back the memory and end any workers. Dropping the last reference does so too."""
        with self._turn():
            self._finalizer()

    exit = shutdown = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._host.facts.plugin_methods:
            raise AttributeError(f"LLM has no attribute {name!r}")
        return lambda *arguments, **keywords: self._host.call_plugin(name, arguments, keywords)


_GENERATE_KEYWORDS = list(LLM.generate.__annotations__)
_CHAT_KEYWORDS = list(LLM.chat.__annotations__)


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Number) else batch


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"There are {count} prompts and {len(value)} values of {name}.")
    return value


def _at_position(position: int, error: ValueError) -> ValueError:
    kind = (
        type(error) if isinstance(error, TypeError) else ValueError
    )  # an unknown argument is both
    return kind(f"Request {position}: {error}").with_traceback(error.__traceback__)
