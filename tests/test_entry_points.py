"""The command line, and the ways in that vLLM's scripts use."""

import importlib
import io
import json
import subprocess
import sys

import pytest

from corellm import LLM, EngineArgs, SamplingParams, compat
from corellm.cli import main


@pytest.mark.parametrize("path", compat.ALIASES)
def test_vllms_import_paths(path):
    module = importlib.import_module(path)
    for name, target in compat.ALIASES[path].items():
        home, _, attribute = target.partition(":")
        assert getattr(module, name) is getattr(importlib.import_module(home), attribute)
    with pytest.raises(ImportError):
        importlib.import_module(f"{path}.absent")


def test_parsed_flags_build_an_llm(tiny):
    from corellm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(tiny))
    parser.add_argument("--max-tokens", type=int)
    flags = "--max_tokens 3 --max-model-len=0.1k -tp 1 --pipeline-parallel-size 1 --device cpu"
    args = vars(parser.parse_args([*flags.split(), "--no-enable-prefix-caching"]))
    params = SamplingParams(max_tokens=args.pop("max_tokens"), ignore_eos=True)
    assert (args["max_model_len"], args["enable_prefix_caching"]) == (100, False)
    with LLM(**args) as llm:
        results = llm.generate(["x" * 40] * 2, params)
    assert [(len(r["token_ids"]), r.num_cached_tokens) for r in results] == [(3, 0)] * 2


def test_the_progress_bar_shows_tokens_per_second(shared_llm, capsys):
    shared_llm.generate(["a", "b"], use_tqdm=False)
    assert capsys.readouterr().err == ""
    shared_llm.generate(["a", "b"], SamplingParams(n=2))
    last = capsys.readouterr().err.split("\r")[-1]
    assert "2/2" in last
    assert "tokens/s" in last


def test_help_loads_no_torch():
    code = "from corellm.cli import main\ntry: main(['generate', '--help'])\n"
    code += "finally: import sys; assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--tensor-parallel-size" in done.stdout


def test_generate_command(tiny, shared_llm, capsys, monkeypatch):
    expected = shared_llm.generate(["a", "b"], SamplingParams(temperature=0, max_tokens=5))
    flags = ["--temperature", "0", "--max-tokens", "5", "--device", "cpu", "--json"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("a"))
    for words, count in [
        ([str(tiny), "a", "b", *flags], 2),
        ([str(tiny), *flags, "a", "b"], 2),
        (["--model", str(tiny), "a", "--prompt", "b", *flags], 2),
        ([str(tiny), *flags], 1),
    ]:
        assert main(["generate", *words]) == 0
        lines = capsys.readouterr().out.rstrip("\n").split("\n")
        found = [json.loads(line)["token_ids"] for line in lines]
        assert found == [result["token_ids"] for result in expected[:count]]


def test_a_command_reports_an_error_in_one_line(tiny, capsys):
    assert main(["generate", str(tiny), "a", "--top-p", "3"]) == 1
    assert capsys.readouterr().err == "corellm: top_p must be at most 1, got 3.0.\n"


def test_chat_command_keeps_the_conversation(tiny, shared_llm, capsys, monkeypatch):
    def answer(*turns):
        roles = ["user", "assistant", "user"]
        messages = [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]
        return shared_llm.chat(messages, SamplingParams(temperature=0, max_tokens=6))[0]["text"]

    first = answer("Hi")
    expected = [first, answer("Hi", first, "More"), first]
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Hi\nMore\n{'x' * 600}\n/reset\nHi\n"))
    flags = ["--temperature", "0", "--max-tokens", "6", "--device", "cpu"]
    assert main(["chat", str(tiny), *flags]) == 0
    printed = capsys.readouterr()
    assert printed.out == "".join(f"{text}\n" for text in expected)
    assert "max_model_len is 512" in printed.err
