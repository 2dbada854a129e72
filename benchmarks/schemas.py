#!/usr/bin/env python3
"""Score guided decoding on a file of JSON schemas; the last line printed is JSON.

    python schemas.py cases.jsonl            # are valid instances allowed, and invalid ones not?
    python schemas.py cases.jsonl --close    # does close_on_length get a random model to an end?

Each line of the file is {"id", "schema", "valid": [instances], "invalid": [instances]}.
"""

import argparse
import json
import statistics
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema
import referencing
import transformers

from corellm import LLM, SamplingParams
from corellm._interpreter import rare_collections
from corellm.testing import tiny_checkpoint
from corellm.text.tokenizer import Tokenizer
from corellm_guided import GuidedDecodingParams, UnenforcedKeywordWarning
from corellm_guided._backends import Grammar
from corellm_guided._compiler import Compiler
from corellm_guided._constraint import constraint_of
from corellm_guided._options import Defaults
from corellm_guided._verdict import check_answer
from corellm_guided._vocabulary import Vocabulary, allows


def engine_config(args: argparse.Namespace) -> dict[str, Any]:
    """The instances are labelled by the standard, which allows properties that are not listed."""
    return {
        "backend": args.backend,
        "compile_timeout": args.timeout,
        "disable_additional_properties": args.closed or args.backend == "outlines",
    }


def past_masks(grammar: Grammar, tokens: list[int] | None, seconds: list[float]) -> bool:
    """Whether each token, and then the end, is in the mask that the step loop would apply."""
    backend = grammar.backend
    matcher = backend.start(grammar)
    for token in [] if tokens is None else [*tokens, backend.vocabulary.end]:
        start = time.thread_time()
        mask = backend.next_mask(matcher)
        seconds.append(time.thread_time() - start)
        if not allows(mask, token) or backend.failure(matcher):
            return False
        if token == backend.vocabulary.end:
            return True
        backend.accept(matcher, token)
    return False


def score(cases: list[dict[str, Any]], args: argparse.Namespace) -> dict[str, Any]:
    hf = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    vocabulary = Vocabulary.of(hf, Tokenizer(hf).token_bytes, len(hf))
    defaults = Defaults(**engine_config(args))
    compiler = Compiler(vocabulary, defaults.compile_timeout)
    # The first constraint loads the library, and the first pattern starts its helper process.
    first = GuidedDecodingParams(json={"type": "string", "pattern": "^a$"})
    compiler.compile(constraint_of(first, defaults))

    def tokenize(text: str) -> list[int] | None:
        tokens, data = hf.encode(text, add_special_tokens=False), text.encode(errors="replace")
        return tokens if vocabulary.text(tokens) == data else vocabulary.spell(data)

    names = "passing valid_refused invalid_past_mask invalid_accepted compile_errors with_gaps"
    counts = Counter(dict.fromkeys(names.split(), 0))
    wall, cpu, mask_seconds = [], [], []
    for case in cases:
        started = time.perf_counter(), time.process_time()
        try:
            params = GuidedDecodingParams(json=case["schema"])
            compiled = compiler.compile(constraint_of(params, defaults))
        except ValueError as error:
            counts["compile_errors"] += 1
            print(f"{case['id']}: {error}")
            continue
        finally:
            wall.append(time.perf_counter() - started[0])
            cpu.append(time.process_time() - started[1])
        faults: Counter[str] = Counter()
        for label in ("valid", "invalid"):
            for instance in case[label]:
                text = json.dumps(instance, ensure_ascii=False)
                accepted = allowed = past_masks(compiled.grammar, tokenize(text), mask_seconds)
                try:
                    if allowed:
                        check_answer(compiled, text)
                except ValueError:
                    accepted = False
                faults["valid_refused"] += label == "valid" and not accepted
                faults["invalid_past_mask"] += label == "invalid" and allowed
                faults["invalid_accepted"] += label == "invalid" and accepted
        counts.update(faults)
        counts["passing"] += not faults["valid_refused"] and not faults["invalid_accepted"]
        counts["with_gaps"] += bool(compiled.grammar.gaps)
        if +faults:
            gaps = sorted({gap.keyword for gap in compiled.grammar.gaps})
            print(f"{case['id']}: {dict(+faults)}, unenforced: {gaps}")
    timings = {
        "compile_ms_p50": percentile(wall, 50) * 1e3,
        "compile_ms_p99": percentile(wall, 99) * 1e3,
        "compile_cpu_ms_p50": percentile(cpu, 50) * 1e3,
        "compile_cpu_ms_p99": percentile(cpu, 99) * 1e3,
        "mask_cpu_us_mean": statistics.fmean(mask_seconds or [0]) * 1e6,
    }
    return {"cases": len(cases), **counts, **{k: round(v, 1) for k, v in timings.items()}}


def percentile(values: list[float], rank: int) -> float:
    return sorted(values)[max(0, -(-len(values) * rank // 100) - 1)]


def close(cases: list[dict[str, Any]], args: argparse.Namespace) -> dict[str, Any]:
    """Generate one document for each schema, and let `jsonschema` alone judge it."""
    hf = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    counts = Counter(valid=0, forced=0, refused=0, errors=0, invalid_unreported=0)
    with tempfile.TemporaryDirectory() as folder:
        ends = {"bos_token_id": hf.bos_token_id, "eos_token_id": hf.eos_token_id}
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": len(hf)}
        tiny_checkpoint(folder, max_position_embeddings=args.max_tokens + 8, **ends, **sizes)
        hf.save_pretrained(folder)
        llm = LLM(folder, device="cpu", structured_outputs_config=engine_config(args))
    runnable = []
    for seed, case in enumerate(cases):
        guided = GuidedDecodingParams(json=case["schema"], close_on_length=True)
        runnable.append(
            SamplingParams(
                guided_decoding=guided,
                max_tokens=args.max_tokens,
                temperature=args.temperature,
                seed=seed,
            )
        )
    for case, result in zip(cases, generate_all(llm, runnable), strict=True):
        if isinstance(result, ValueError) or result.error:
            counts["refused" if isinstance(result, ValueError) else "errors"] += 1
            print(f"{case['id']}: {getattr(result, 'error', result)}")
            continue
        output = result.outputs[0]
        valid = is_valid(case["schema"], output.text)
        counts["valid" if valid else "invalid_unreported"] += 1
        counts["forced"] += output.forced_from is not None
        if not valid:
            print(f"{case['id']}: jsonschema rejects {output.text!r}")
    return {"cases": len(cases), **counts, "valid_share": round(counts["valid"] / len(cases), 4)}


def generate_all(llm: LLM, batch: list[SamplingParams]) -> list[Any]:
    """A result for each request, or its refusal. One refusal fails a call, so halve around it."""
    try:
        return llm.generate(["JSON:"] * len(batch), batch, use_tqdm=False)
    except ValueError as error:
        if len(batch) == 1:
            return [error]
    half = len(batch) // 2
    return generate_all(llm, batch[:half]) + generate_all(llm, batch[half:])


def is_valid(schema: Any, text: str) -> bool:
    dialect = jsonschema.validators.validator_for(schema)
    validator = dialect(
        schema, registry=referencing.Registry(), format_checker=dialect.FORMAT_CHECKER
    )
    try:
        return validator.is_valid(json.loads(text))
    except Exception:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="auto", help="or llguidance, xgrammar, outlines")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth case")
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds for one compilation")
    parser.add_argument(
        "--no-additional-properties",
        dest="closed",
        action="store_true",
        help="allow only listed properties, as requests do by default and outlines always does",
    )
    parser.add_argument("--close", action="store_true", help="measure close_on_length")
    parser.add_argument("--max-tokens", type=int, default=512, help="with --close")
    parser.add_argument("--temperature", type=float, default=1.0, help="with --close")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UnenforcedKeywordWarning)
    with args.file.open(encoding="utf-8") as lines:
        cases = [json.loads(line) for line in lines if line.strip()][:: args.every]
    if not cases:
        parser.error(f"{args.file} has no cases")
    with rare_collections():  # as in an engine
        print(json.dumps((close if args.close else score)(cases, args)))


if __name__ == "__main__":
    main()
