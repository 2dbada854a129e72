"""Starts and finishes guided requests, for one engine."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial

from corellm.metrics import Counter, Gauge, Metric
from corellm.outputs import CompletionOutput
from corellm.plugins import THOUGHT_TAGS, PluginContext, RequestView
from corellm.sampling_params import SamplingParams
from corellm_guided import _pace
from corellm_guided._allowance import Allowance
from corellm_guided._apply import warm_up
from corellm_guided._backends import Grammar
from corellm_guided._closing.budget import CLOSING, Budget
from corellm_guided._compiler import Compiled, Compiler
from corellm_guided._foresight import Foresight
from corellm_guided._guide import Guide
from corellm_guided._masker import Masker
from corellm_guided._options import THINK_PARSERS, Defaults, advice
from corellm_guided._params import UnenforcedKeywordWarning
from corellm_guided._requests import Reading
from corellm_guided._tags.reading import Tags
from corellm_guided._thinking import DROPS_SPACE, PHASES, Phase, Thinking
from corellm_guided._thought_calls import ThoughtCalls
from corellm_guided._verdict import check_answer
from corellm_guided._vocabulary import Vocabulary
from corellm_guided._workers import Workers

_FIRST_PHASE = "_guided_first_phase"  # a result field that `finish` takes out again
_SPECIALS = "_guided_specials"  # and another
_GAPS_NAMED, _GAPS_LISTED = 10, 100  # in a refusal, and in each result
_CHECK = "The final check"


class Runtime:
    def __init__(
        self, context: PluginContext, defaults: Defaults, is_stopped: Callable[[], bool]
    ) -> None:
        tokenizer, engine = context.tokenizer, context.engine
        if tokenizer is None:
            raise ValueError("Guided decoding needs a tokenizer, and skip_tokenizer_init is set.")
        self._defaults, self._eos = defaults, engine.eos_token_ids
        self._vocabulary = Vocabulary.of(tokenizer, context.token_bytes, engine.vocab_size)
        self._is_stopped = is_stopped
        self._compiler = Compiler(self._vocabulary, defaults.compile_timeout, is_stopped)
        self.masker = Masker(self._vocabulary, defaults.mask_timeout)
        self.workers = Workers(self.masker)
        self.foresight = Foresight(tokenizer, self._vocabulary)
        is_named = defaults.reasoning_parser not in ("auto", "none")
        self._thinkings = lru_cache(32)(partial(Thinking, tokenizer, self._vocabulary, is_named))
        # Requests then share one set, which a step compares by its identity.
        self._ends = lru_cache(32)(partial(_ends, self._vocabulary, self._eos))
        self._adds_first_space = context.adds_first_space
        warm_up(engine.device)

    def start(self, request: RequestView, reading: Reading) -> Guide:
        def is_abandoned() -> bool:
            return request.is_abandoned

        settings = reading.settings
        compiled = self._compiler.compile(reading.constraint, is_abandoned)
        grammar = compiled.for_request()
        backend = grammar.backend
        ends = self._ends(request.stop_token_ids)
        if compiled.record.first_is_slow is None:
            _time_first_mask(grammar, compiled.record)
        matcher, pace = backend.start(grammar), _pace.Pace(compiled.record)
        guide = Guide(grammar, backend, matcher, ends, request.num_prompt_tokens, pace)
        guide.recache = partial(self._compiler.keep, compiled)
        guide.writes_json = compiled.constraint.kind in ("json", "structural_tag")
        specials = [*compiled.parsed.specials] if isinstance(compiled.parsed, Tags) else []
        thinking = self._thinking(reading, specials)
        if specials:
            request.result_fields[_SPECIALS] = specials
        self._allow_thought(guide, thinking, request, reading)
        self._allow_first_space(guide, compiled, reading)
        if guide.phase is not Phase.ANSWER:
            guide.thinking, request.result_fields[_FIRST_PHASE] = thinking, guide.phase.name
        if settings.close_on_length:
            with self._allowance(CLOSING, "compile_timeout", is_abandoned):
                guide.budget = Budget(
                    backend,
                    matcher,
                    compiled.shapes,
                    ends=ends,
                    thinking=guide.thinking,
                    phase=guide.phase,
                    max_tokens=request.params.max_tokens or 0,
                )
        guide.plan_next_mask()
        # A wrong draft would pass through the state of a budget or of a user's function. And an
        # answer that ends before min_tokens can be told so only on a row that is no draft.
        params = request.params
        guide.may_guess = not (guide.budget or params.logits_processors or params.min_tokens)
        request.result_fields.update(
            answer=None,
            parsed=None,
            unenforced=_announce_gaps(compiled, settings.strict),
            forced_from=None,
            forced_from_token=None,
        )
        return guide

    def close(self, request: RequestView, guide: Guide) -> None:
        self.workers.close(request, guide)
        if guide.recache is not None:
            guide.recache()

    def _thinking(self, reading: Reading, specials: Sequence[int]) -> Thinking:
        usual = THINK_PARSERS.get(self._defaults.reasoning_parser, THOUGHT_TAGS)
        return self._thinkings(tuple(reading.settings.thought_tags or usual), tuple(specials))

    def _allowance(
        self, task: str, option: str, is_abandoned: Callable[[], bool] = lambda: False
    ) -> Allowance:
        seconds = getattr(self._defaults, option)
        too_slow = f"{task} took over {seconds} s. {advice(option)}."
        return Allowance(task, seconds, too_slow, lambda: self._is_stopped() or is_abandoned())

    def _allow_thought(
        self, guide: Guide, thinking: Thinking, request: RequestView, reading: Reading
    ) -> None:
        settings = reading.settings
        if self._defaults.reasoning_parser == "none":
            return
        budget = guide.thought_limit = settings.thinking_budget
        if settings.reply_start is None:
            guide.phase = thinking.phase_after_prompt(request.token_ids)
        else:
            guide.phase = PHASES[settings.reply_start]
        if budget == 0 and guide.phase is Phase.UNDECIDED:
            guide.phase = Phase.ANSWER
        if guide.phase is Phase.ANSWER:
            return
        if settings.close_on_length and thinking.may_hold_json:
            raise ValueError("close_on_length cannot tell this model's thought tags from JSON.")
        limit, closing = request.params.max_tokens or 0, thinking.closing()
        if budget is not None and budget + len(closing) >= limit:
            raise ValueError(
                f"thinking_budget={budget} and the tag that ends the thought leave no room for "
                f"an answer within max_tokens={limit}."
            )
        if settings.thought_call is not None:
            call = self._compile_call(reading, lambda: request.is_abandoned)
            guide.thought_calls = ThoughtCalls(call.grammar, call.opener)
            guide.may_be_empty = guide.backend.is_complete(guide.matcher)

    def _compile_call(
        self, reading: Reading, is_abandoned: Callable[[], bool] = lambda: False
    ) -> Compiled:
        call = self._compiler.compile(reading.thought_call, is_abandoned)
        if not call.opener:
            raise ValueError("thought_call must begin with fixed text.")
        return call

    def _allow_first_space(self, guide: Guide, compiled: Compiled, reading: Reading) -> None:
        """SentencePiece spells a first word with a space, which the result's text leaves out."""
        if not self._adds_first_space or guide.phase is Phase.THOUGHT:
            return
        if (is_dropped := reading.starts_text) is not False:
            guide.phase = Phase.FIRST if guide.phase is Phase.ANSWER else Phase.FIRST_OR_THOUGHT
            guide.first_mask = compiled.first_mask if is_dropped else None

    def finish(
        self, params: SamplingParams, reading: Reading, completion: CompletionOutput
    ) -> None:
        """Add the answer and its value to a completion, or raise if it breaks its constraint."""
        settings = reading.settings
        fields, tokens, stop = (
            completion.plugin_fields,
            completion.token_ids,
            completion.stop_reason,
        )
        phase = Phase[fields.pop(_FIRST_PHASE, "ANSWER")]
        thinking = self._thinking(reading, fields.pop(_SPECIALS, ()))
        ends = self._ends(
            frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos)
        )
        end = min(map(tokens.index, ends.intersection(tokens)), default=len(tokens))
        data = thinking.answer(phase, tokens[:end])

        def has_left() -> bool:
            return completion.finish_reason == "abort"

        if data is None:
            if settings.thought_call is not None and end < len(tokens):
                thought = b"".join(map(thinking.text, tokens[:end]))
                fields["thought_calls"] = self._calls_in_thought(reading, thought, has_left)
            elif completion.finish_reason == "stop":
                raise ValueError(f"{stop!r} stopped it before its answer began.")
            return
        answer = data.decode(errors="replace")
        if isinstance(stop, str) and end == len(tokens):
            earlier = thinking.answer(phase, tokens[:-1]) or b""
            answer = _before_stop(answer, len(earlier.decode(errors="ignore")), stop, params)
        fields["answer"] = answer
        if completion.finish_reason == "stop" or end < len(tokens) or settings.close_on_length:
            compiled = self._compiler.compile(reading.constraint, has_left)
            with self._allowance(_CHECK, "check_timeout", has_left):
                fields["parsed"] = check_answer(compiled, answer, settings.json)
        forced = fields["forced_from_token"]
        if forced is not None and forced >= len(tokens):
            fields["forced_from_token"] = None
        elif forced is not None:
            completion.finish_reason, completion.stop_reason = "length", None
            shown = self._shown(tokens[:forced], params)
            fields["forced_from"] = len(shown.removeprefix(" ") if phase in DROPS_SPACE else shown)

    def _calls_in_thought(
        self, reading: Reading, thought: bytes, has_left: Callable[[], bool]
    ) -> list[str]:
        call = self._compile_call(reading)
        watch = ThoughtCalls(call.grammar, call.opener)
        with self._allowance(_CHECK, "check_timeout", has_left):
            watch.push(thought)
            for text in watch.calls:
                check_answer(call, text)
        return list(watch.calls)

    def _shown(self, tokens: list[int], params: SamplingParams) -> str:
        hidden = {} if params.skip_special_tokens else self._vocabulary.special
        pieces = [hidden.get(token) or self._vocabulary.tokens[token] for token in tokens]
        text = b"".join(pieces).decode(errors="replace")
        return text.removesuffix("\ufffd")  # a character that the ending completes is part of it

    def metrics(self) -> Iterator[Metric]:
        for name, count in self._compiler.counts.items():
            yield Counter(f"corellm:guided_cache_{name}", count)
        yield Gauge("corellm:guided_cache_entries", len(self._compiler))


def _ends(vocabulary: Vocabulary, eos: Iterable[int], stops: frozenset[int]) -> frozenset[int]:
    """With `ignore_eos` and no stop token, end tokens pad the answer up to `max_tokens`."""
    for tokens in (stops, eos):
        if known := frozenset(token for token in tokens if token < vocabulary.end):
            return known
    raise ValueError("Guided decoding needs an end token, and has none. Set stop_token_ids.")


def _before_stop(text: str, earlier: int, stop: str, params: SamplingParams) -> str:
    """Cut `text` where the result's is cut: at a stop string that ends behind `text[:earlier]`."""
    at = text.find(stop, max(0, earlier - len(stop) + 1))
    if params.include_stop_str_in_output:
        return text if at < 0 else text[: at + len(stop)]
    return text[: max(at, 0)]


def _time_first_mask(grammar: Grammar, record: _pace.Record) -> None:
    backend = grammar.backend
    matcher, stopwatch = backend.start(grammar), _pace.Stopwatch()
    backend.next_mask(matcher)
    seconds = stopwatch.seconds()
    is_slow = seconds > _pace.SLOW_SECONDS and not backend.remembers(matcher)
    if is_slow:
        record.note_slow(seconds)
    record.first_is_slow = is_slow


def _announce_gaps(compiled: Compiled, strict: bool) -> list[str]:
    count = len(compiled.grammar.gaps)
    gaps = [str(gap) for gap in compiled.grammar.gaps[:_GAPS_LISTED]]
    cannot = f"The {compiled.grammar.backend.name} backend cannot enforce"
    if gaps and strict:
        more = f" and {count - _GAPS_NAMED} more" if count > _GAPS_NAMED else ""
        named = ", ".join(gaps[:_GAPS_NAMED])
        raise ValueError(f"{cannot} {named}{more} while decoding, and strict is set.")
    if gaps:  # A server logs this, so it quotes none of the schema's own names.
        keywords = ", ".join(sorted({repr(gap.keyword) for gap in compiled.grammar.gaps}))
        message = (
            f"{cannot} {keywords} while decoding. The result's `unenforced` says where. An output "
            "that breaks the schema will be reported as an error."
        )
        warnings.warn(message, UnenforcedKeywordWarning, stacklevel=1)
    return gaps + [f"and {count - _GAPS_LISTED} more"] * (count > _GAPS_LISTED)
