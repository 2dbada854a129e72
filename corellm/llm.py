"""Offline inference, in the caller's process."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from corellm._options import check_value
from corellm.config import EngineArgs
from corellm.frontend.engines import calls
from corellm.frontend.frontend import Frontend
from corellm.frontend.offline import Offline, as_batch, one_each
from corellm.frontend.pooling_calls import PoolingCalls
from corellm.frontend.starting import start_for_one_thread
from corellm.frontend.trainers import engine_view
from corellm.inputs import PromptType
from corellm.metrics import Metric
from corellm.outputs import RequestOutput
from corellm.sampling_params import SamplingParams
from corellm.text.chat import ChatFormat, load_template

__all__ = ["LLM"]

Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM(PoolingCalls):
    """A model, ready to run. `options` are the fields of EngineArgs, and the plugins' own."""

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        setup, self._engine = start_for_one_thread(
            EngineArgs(model, tokenizer=tokenizer, **options)
        )
        self._finalizer = weakref.finalize(self, self._engine.close)
        self.frontend = Frontend(setup, self._engine.limits)
        self._offline = Offline(self._engine, self.frontend)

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
        self.frontend.require("generate")
        batch = as_batch(prompt_token_ids if prompts is None else prompts)
        keywords = self.frontend.inputs.check_keywords(keywords, _GENERATE_KEYWORDS)
        params = one_each("sampling_params", sampling_params, len(batch))
        return self._offline.run(batch, params, keywords, use_tqdm)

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
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list. Unless set, `max_tokens` is the context's."""
        self.frontend.require("generate")
        check_value("messages", messages, list)
        check_value("tools", tools, list | None)
        check_value("chat_template", chat_template, str | None)
        check_value("chat_template_kwargs", chat_template_kwargs, dict | None)
        formats = Literal["auto", "string"]
        check_value("chat_template_content_format", chat_template_content_format, formats)
        keywords = self.frontend.inputs.check_keywords(keywords, _CHAT_KEYWORDS)
        template = load_template(chat_template)
        prompting = add_generation_prompt and not continue_final_message
        form = ChatFormat(
            template,
            tools,
            prompting,
            continue_final_message,
            chat_template_kwargs,
            mm_processor_kwargs,
        )
        read = partial(self.frontend.read_chat, form)
        many = bool(messages) and isinstance(messages[0], list | tuple)
        batch = messages if many else [messages]
        params = one_each("sampling_params", sampling_params, len(batch))
        return self._offline.run(batch, params, keywords, use_tqdm, read)

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        """Either "generate", or the tasks that PoolingParams may name."""
        return self.frontend.tasks

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer."""
        return self.frontend.inputs.tokenizer("get_tokenizer").hf

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings that the model's generation config gives a request that makes none."""
        return SamplingParams(**self.frontend.inputs.defaults)

    def get_metrics(self) -> list[Metric]:
        return [*self._engine.call(calls.GetMetrics()).result(), *self.frontend.stats.collect()]

    def reset_prefix_cache(self) -> bool:
        with self._offline.turn():
            self._engine.call(calls.ResetPrefixCache()).result()
        return True

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        """Call a worker's method, or `method(worker, ...)`, on every rank. Return each result."""
        call = calls.CollectiveRpc(method, timeout, args, kwargs)
        with self._offline.turn():
            return calls.values_of(self._call_once("collective_rpc", call))

    def apply_model(self, func: Callable[[Any], Any]) -> list[Any]:
        """Return `func(model)` of every rank."""
        return self.collective_rpc("apply_model", args=(func,))

    def sleep(self, level: int = 1) -> None:
        """Give the memory back. Level 1 keeps the weights on the host, and level 2 forgets them."""
        self._control(calls.Sleep(level, self.frontend.setup.args.enable_sleep_mode))

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Take the memory of the "weights", of the "kv_cache", or by default of both."""
        calls.WakeUp.check(self._control(calls.WakeUp(tags)))

    def is_sleeping(self) -> bool:
        return bool(self._control(calls.IsSleeping()))

    @property
    def llm_engine(self) -> Any:
        """It has only `model_executor.driver_worker.model_runner.model`, which trainers use."""
        args = self.frontend.setup.args
        return engine_view(self.apply_model, args._num_ranks == args.data_parallel_size == 1)

    def _control(self, call: calls.Call[int]) -> int:
        with self._offline.turn():
            return self._call_once(repr(call), call)

    def _call_once(self, name: str, call: calls.Call[Any]) -> Any:
        return self._engine.once(name, lambda: self._engine.call(call).result())

    def close(self) -> None:
        """Give back the memory and end any workers. Dropping the last reference does so too."""
        with self._offline.turn():
            if self._finalizer.alive:
                self._finalizer()
                self.frontend.stats.close()

    exit = shutdown = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._engine.limits.plugin_methods:
            why = ", since beam search is not supported" if name == "beam_search" else ""
            raise AttributeError(f"LLM has no attribute {name!r}{why}")

        def method(*arguments: Any, **keywords: Any) -> Any:
            return self._call_once(name, calls.PluginMethod(name, arguments, keywords))

        return method


_GENERATE_KEYWORDS = list(LLM.generate.__annotations__)
_CHAT_KEYWORDS = list(LLM.chat.__annotations__)
