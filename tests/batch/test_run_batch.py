"""`corellm run-batch`, from its command line to its files."""

import datetime
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from corellm import LoRARequest, SamplingParams
from corellm.async_llm import AsyncLLM
from corellm.batch._job.pump import row_seed
from corellm.plugins import LogitsProcessor, hookimpl
from corellm.testing import ScriptedModel, scripted_checkpoint

TEXTS = ["Once upon a time", "café", "a", "The river, and the stone", "two\nlines"]
GREEDY = SamplingParams(temperature=0, max_tokens=4)
FLAGS = "--temperature=0", "--max-tokens=4"
RAW = *FLAGS, "--no-chat"
USER = [{"role": "user", "content": "Hi"}]


def write(rows, name="in.jsonl"):
    """A row that is text goes in as it is, so that it can be a broken line."""
    lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
    Path(name).write_text("\n".join(lines) + "\n", "utf-8")


def table(texts=TEXTS):
    write({"id": number, "prompt": text} for number, text in enumerate(texts))


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def texts_of(results):
    return [result.outputs[0].text for result in results]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_table_equals_llm_generate_and_keeps_its_columns(batch, shared_llm):
    table()
    ran = batch(*RAW, "--max-num-seqs=2")
    results = shared_llm.generate(TEXTS, GREEDY, use_tqdm=False)
    assert ran.status == 0
    assert ran.rows == [
        {
            "id": number,
            "prompt": result.prompt,
            "generated_text": result.outputs[0].text,
            "finish_reason": result.outputs[0].finish_reason,
            "num_input_tokens": len(result.prompt_token_ids),
            "num_generated_tokens": len(result.outputs[0].token_ids),
            "error": None,
        }
        for number, result in enumerate(results)
    ]
    assert "5/5 [" in ran.said and "5 rows: 5 succeeded, 0 failed" in ran.said

    chained = batch(*RAW, "--prompt-column=id", source="out.jsonl", output="next.jsonl")
    assert chained.column("generated_text") == texts_of(results)
    assert chained.column("generated_text_2") == texts_of(
        shared_llm.generate(list("01234"), GREEDY, use_tqdm=False)
    )


def test_a_template_and_a_system_prompt_on_a_sheet_from_excel(batch, shared_llm):
    Path("in.csv").write_bytes("Cities\r\n\r\nCity;N\r\nKöln;1,5\r\nOslo;-2\r\n".encode("utf-16"))
    flags = "--template={city} has {n}", "--system-prompt=Be brief"
    ran = batch(*FLAGS, *flags, source="in.csv")
    system = {"role": "system", "content": "Be brief"}
    chats = [[system, {"role": "user", "content": t}] for t in ("Köln has 1,5", "Oslo has -2")]
    assert ran.column("generated_text") == texts_of(shared_llm.chat(chats, GREEDY, use_tqdm=False))
    assert ran.column("N") == ["1,5", "-2"]


def test_bad_rows_fail_alone_with_their_line_numbers(batch):
    good = {"prompt": "fine"}
    bad = ['{"prompt": "cut', "[1]", {"prompt": None}, {"prompt": " "}, {"prompt": "x" * 600}]
    write([good, "", *bad, {"prompt": [99999]}, {"text": "other column"}, good])
    ran = batch(*RAW)
    causes = ["valid JSON", "JSON object", "null or", "is empty", "600 tokens", "99999", "null or"]
    first, *errors, last = ran.column("error")
    for line, (error, cause) in enumerate(zip(errors, causes, strict=True), 3):
        assert error.startswith(f"line {line}: ") and cause in error
    assert first is last is None and ran.rows[0] == ran.rows[-1]
    assert ran.status == 3 and "2 succeeded, 7 failed" in ran.said

    before, again = files(), batch(*RAW)
    assert again.status == 3 and "(9 from an earlier run): 2 succeeded, 7 failed" in again.said
    assert files() == before


def test_every_row_failing_has_its_own_status_and_truncation_helps(batch):
    table(["x" * 600])
    assert batch(*RAW).status == 4
    ran = batch(*RAW, "--truncate-prompt-tokens=9", "--overwrite")
    assert (ran.status, ran.column("num_input_tokens")) == (0, [9])


def test_openai_lines_on_a_model_that_generates(batch, shared_llm, tiny):
    good = request("x", "/v1/completions", prompt="a")
    write(
        [
            request("chat", "/v1/chat/completions", model=str(tiny), messages=USER),
            request("embed", "/v1/embeddings", input="a"),
            request("plain", "/v1/completions", prompt="café", max_tokens=2),
            "{broken",
            good | {"url": "/v1/load_lora_adapter"},
            good | {"body": {"prompt": "a", "stream": True}},
            good | {"body": {"prompt": "a", "model": "other"}},
            good | {"body": {"prompt": "a", "response_format": {"type": "json_schema"}}},
        ]
    )
    ran = batch(*FLAGS)
    assert ran.status == 3
    assert ran.column("custom_id") == ["chat", "embed", "plain", None, *"xxxx"]
    assert all(list(row) == ["id", "custom_id", "response", "error"] for row in ran.rows)
    replies, errors = ran.column("response"), ran.column("error")
    assert [reply["status_code"] for reply in replies] == [200, 400, 200, 400, 404, 400, 404, 400]
    assert [error and error["line"] for error in errors] == [None, 2, None, 4, 5, 6, 7, 8]
    assert "cannot embed" in errors[1]["message"] and "--runner pooling" in errors[1]["message"]
    chat = shared_llm.chat(USER, GREEDY, use_tqdm=False)
    plain = shared_llm.generate("café", SamplingParams(temperature=0, max_tokens=2), use_tqdm=False)
    assert [replies[0]["body"]["choices"][0]["message"]["content"]] == texts_of(chat)
    assert [replies[2]["body"]["choices"][0]["text"]] == texts_of(plain)


def test_openai_lines_and_a_table_on_a_model_that_embeds(batch, cpu_llm):
    llm = cpu_llm(runner="pooling")
    vectors = [pytest.approx(r.outputs.embedding, abs=1e-5) for r in llm.embed(TEXTS)]
    scores = [result.outputs.score for result in llm.score("a", TEXTS)]
    write(
        [
            request("embed", "/v1/embeddings", input=TEXTS),
            request("chat", "/v1/chat/completions", messages=USER),
            request("score", "/score", text_1="a", text_2=TEXTS),
            request("rerank", "/v1/rerank", query="a", documents=TEXTS, top_n=1),
        ]
    )
    ran = batch("--runner=pooling")
    embedded, refused, scored, ranked = (reply["body"] for reply in ran.column("response"))
    assert [entry["embedding"] for entry in embedded["data"]] == vectors
    assert [entry["score"] for entry in scored["data"]] == pytest.approx(scores, abs=1e-5)
    assert [entry["index"] for entry in ranked["results"]] == [TEXTS.index("a")]
    assert ran.status == 3 and "To generate, load a language model" in refused["error"]["message"]

    table([*TEXTS, USER])
    ran = batch("--runner=pooling", "--overwrite")
    assert ran.column("embedding") == [*vectors, None]
    assert "not the messages of a chat" in ran.column("error")[-1]
    ran = batch("--runner=pooling", "--max-tokens=3", output="other.jsonl")
    assert ran.status == 1 and "--max-tokens cannot be used" in ran.said
    assert not list(Path().glob("other*"))


def test_a_schema_gives_parsed_answers_and_one_cut_short_is_an_error(batch):
    properties = {"ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["ok"]}
    write([schema | {"additionalProperties": False}], "schema.json")
    table(["a", "x" * 62])
    ran = batch("--schema=schema.json", "--max-model-len=64", "--seed=0", "--no-chat")
    whole, cut = ran.rows
    assert whole["parsed"] == json.loads(whole["generated_text"])
    assert whole["parsed"] in ({"ok": True}, {"ok": False})
    assert cut["error"].startswith("line 2: The JSON was cut off") and ran.status == 3

    write([{"type": "no such type"}], "schema.json")
    ran = batch("--schema=schema.json", output="other.jsonl")
    assert ran.status == 1 and "no such type" in ran.said and not list(Path().glob("other*"))


def make_adapter(folder, seed):
    Path(folder).mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_modules": ["q_proj"]}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    draw = torch.Generator().manual_seed(seed)
    name = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"
    tensors = {
        name.format(layer, side): torch.randn(shape, generator=draw)
        for layer in range(2)
        for side, shape in [("A", (2, 64)), ("B", (64, 2))]
    }
    save_file(tensors, Path(folder, "adapter_model.safetensors"))
    return LoRARequest(folder, seed, folder)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (['{"name": "a", "path": 5}'], "takes NAME=PATH"),
        (['{"name": "a"'], "takes NAME=PATH"),
        (['{"name": "a", "path": "b", "rank": "8"}'], "takes NAME=PATH"),
        (["a"], "takes NAME=PATH"),
        (["a=b", '{"name": "a", "path": "c"}'], "gives the name 'a' twice"),
    ],
)
def test_a_bad_list_of_adapters_is_refused(batch, values, cause):
    write([{"prompt": TEXTS[0], "lora": "a"}])
    ran = batch(*RAW, "--adapter-column=lora", "--lora-modules", *values)
    assert ran.status == 1 and f"--lora-modules {cause}" in ran.said


def test_each_row_chooses_its_adapter_and_a_late_one_can_be_retried(batch, cpu_llm, started):
    adapters = [make_adapter("one", 1), make_adapter("two", 2), None]
    llm = cpu_llm(enable_lora=True)
    expected = texts_of(llm.generate([TEXTS[0]] * 3, GREEDY, False, lora_request=adapters))
    assert len(set(expected)) == 3
    write({"prompt": TEXTS[0], "lora": name} for name in ["named", "two", "", "late"])
    flags = *RAW, "--adapter-column=lora", "--lora-modules=named=one"
    ran = batch(*flags)
    assert ran.column("generated_text") == [*expected, None]
    assert ran.column("error")[3].startswith("line 4: The adapter 'late' is neither")

    make_adapter("late", 1)
    started.clear()
    ran = batch(*flags, "--retry-failed")
    assert (ran.status, len(started)) == (0, 1)
    assert ran.column("generated_text") == [*expected, expected[0]]
    make_adapter("two", 3)
    assert "the adapter 'two' changed" in batch(*flags).said


def test_a_row_is_rendered_with_its_adapters_template(batch):
    make_adapter("one", 1)
    Path("one", "chat_template.jinja").write_text("own {{ messages[0].content }}")
    write({"prompt": "a", "lora": name} for name in ["one", ""])
    assert batch(*FLAGS, "--adapter-column=lora").column("num_input_tokens") == [len("own a"), 19]


def test_model_text_stays_text_in_csv(batch, plugged, tmp_path):
    model = ScriptedModel()
    model.say(b'=SUM(1;2),"\n@x', after=1)
    write(["n,prompt", "-1,a"], "in.csv")
    folder = scripted_checkpoint(tmp_path / "scripted")
    ran = batch(plugged(model), "--no-chat", source="in.csv", output="out.csv", model=folder)
    assert (ran.column("n"), ran.column("generated_text")) == (["-1"], ["'=SUM(1;2),\"\n@x"])
    assert ran.output.read_bytes().startswith(b"\xef\xbb\xbf")


def test_parquet_keeps_its_types(batch, shared_llm):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"day": [datetime.date(2026, 1, 2)] * 3, "n": pa.array([1, None, 3], pa.int8())}
    given = pa.table(columns | {"prompt": ["a", None, "café"]})
    pq.write_table(given, "in.parquet")
    names = {"source": "in.parquet", "output": "out.parquet"}
    assert batch(*RAW, **names).status == 3
    result = pq.read_table("out.parquet")
    assert result.select(given.column_names).equals(given)
    first, last = texts_of(shared_llm.generate(["a", "café"], GREEDY, use_tqdm=False))
    assert result["generated_text"].to_pylist() == [first, None, last]
    assert result["error"][1].as_py().startswith("row 2: ")
    assert batch(*RAW, "--retry-failed", **names).status == 3
    assert pq.read_table("out.parquet").equals(result)
    pq.write_table(given, "out.parquet")
    assert "was changed after its job wrote it" in batch(*RAW, **names).said

    write([{"text": "a", "any": 1}, {"text": "b", "any": [2]}])
    assert batch("--runner=pooling", output="vectors.parquet").status == 0
    result = pq.read_table("vectors.parquet").to_pydict()
    assert result["any"] == ["1", "[2]"] and list(map(len, result["embedding"])) == [64, 64]


KILLED = """
import os, sys
from corellm.batch._job.journal import Journal
from corellm.cli import main

def add(self, *row, add=Journal.add):
    add(self, *row)
    if self.done == 40:
        print(flush=True)
        sys.stdin.read()

Journal.add = add
main(sys.argv[1:])
"""


def test_after_kill_9_the_same_command_does_only_the_rest(
    batch, tiny, shared_llm, started, rows_of
):
    texts = [f"row {number}" for number in range(100)]
    table(texts)
    flags = "--max-tokens=3", "--seed=5", "--max-num-seqs=8", "--no-chat"
    words = ["run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--model", tiny, "--device=cpu"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KILLED, *words, *flags], **pipes) as child:
        try:
            assert child.stdout.readline() == b"\n"
            assert "Another job is writing" in batch(*flags).said
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    saved = [row["prompt"] for row in rows_of("out.jsonl")]
    assert len(saved) == 40
    os.truncate("out.jsonl", os.path.getsize("out.jsonl") - 30)  # half of the last line

    ran = batch(*flags)
    assert ran.status == 0 and "Resuming, with 39 of 100 rows done" in ran.said
    assert sorted(started) == sorted(set(texts) - set(saved[:-1]))
    params = [SamplingParams(max_tokens=3, seed=row_seed(5, n)) for n in range(1, 101)]
    assert ran.column("prompt") == texts
    assert ran.column("generated_text") == texts_of(shared_llm.generate(texts, params, False))


def test_a_full_disk_stops_the_job_and_loses_nothing(batch, started):
    texts = [f"{number} {'x' * 20}" for number in range(30)]
    write({"prompt": text, "wide": "y" * 500} for text in texts)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        ran = batch(*FLAGS, output="out.csv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ran.status == 1 and "Make room, and run the same command again" in ran.said
    assert "10 of 30 rows are saved" in ran.said and ran.output.stat().st_size == 6000

    started.clear()
    ran = batch(*FLAGS, output="out.csv")
    assert (ran.status, len(started), ran.column("prompt")) == (0, 20, texts)


class Faulty(LogitsProcessor):
    """Fails the requests for "café" after they have started, as a replica's death does."""

    name, armed = "faulty", True

    @hookimpl
    def corellm_logits_processor(self, context):
        return self

    def wants(self, request):
        return self.armed and bytes(request.token_ids) == "café".encode()

    def apply(self, logits, rows):
        for row in rows:
            row.request.fail("Its replica died.")


@pytest.mark.parametrize("as_requests", [False, True])
def test_a_rerun_redoes_what_the_engine_failed_and_no_other_row(batch, plugged, as_requests):
    rows = [{"prompt": text} for text in ("a", "café", "x" * 600)]
    write([request("x", "/v1/completions", **row) for row in rows] if as_requests else rows)
    plugin, flags = Faulty(), FLAGS if as_requests else RAW
    first = batch(*flags, plugged(plugin))
    before = first.rows
    assert "Its replica died" in str(before[1]["error"])
    assert first.status == 3 and "1 failed inside the engine" in first.said
    assert "replica died" not in first.said  # an engine's error may quote an answer
    plugin.armed = False
    ran = batch(*flags, plugged(plugin))
    assert "(2 from an earlier run): 2 succeeded, 1 failed" in ran.said
    assert ran.rows[::2] == before[::2] and ran.rows[1]["error"] is None


def test_a_dead_engine_stops_the_job_and_costs_no_row(batch, plugged, tmp_path):
    model = ScriptedModel(lambda token, position: {257: 30 / (token - ord("c"))})
    table("abcd")
    flags, folder = [plugged(model), "--max-num-seqs=1"], scripted_checkpoint(tmp_path / "scripted")
    ran = batch(*flags, "--max-tokens=1", "--temperature=0", "--no-chat", model=folder)
    assert ran.status == 1 and "the same command does the rest" in ran.said
    model.say(b"z", after=1)
    ran = batch(*flags, "--max-tokens=1", "--temperature=0", "--no-chat", model=folder)
    assert (ran.status, ran.column("prompt")) == (0, list("abcd"))


def test_it_resumes_only_the_same_job(batch, tiny):
    table()
    assert batch(*FLAGS).status == 0
    before = files()
    retrained = shutil.copytree(tiny, Path("retrained"))
    with (retrained / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    write([{"prompt": "other"}], "other.jsonl")
    for cause, ran in {
        f"the model was {tiny}": batch(*FLAGS, model=retrained),
        "the input was in.jsonl": batch(*FLAGS, source="other.jsonl"),
        "--max-tokens was 4 and is now 5": batch(*FLAGS, "--max-tokens=5"),
        "--template was not set": batch(*FLAGS, "--template=Q: {prompt}"),
        "--dtype was not set": batch(*FLAGS, "--dtype=bfloat16"),
    }.items():
        assert ran.status == 1 and "Cannot resume" in ran.said and cause in ran.said
    assert before.items() <= files().items()

    Path("out.jsonl").write_bytes(before[Path("out.jsonl")].replace(b"Once", b"ONCE"))
    assert "was changed after its job wrote it" in batch(*FLAGS).said
    assert b"ONCE" in Path("out.jsonl").read_bytes()


def test_where_and_how_fast_it_runs_may_change(batch, tiny):
    table()
    assert batch(*FLAGS).status == 0
    os.rename("in.jsonl", "moved.jsonl")
    flags = [
        *("--tensor-parallel-size=2", "--device=cuda", "--gpu-memory-utilization=0.5"),
        *("--kv-cache-memory-bytes=99999", "--max-num-seqs=3", "--no-progress"),
        "--no-capture-at-start",
    ]
    moved = shutil.copytree(tiny, "moved")
    for spread in ("--data-parallel-size=2", "--distributed-executor-backend=ray"):
        ran = batch(*FLAGS, *flags, spread, source="moved.jsonl", model=moved)
        assert ran.status == 0 and "(5 from an earlier run)" in ran.said


def test_under_a_launcher_the_other_ranks_touch_no_file(batch, monkeypatch):
    def other_rank(*arguments, **keywords):
        assert os.listdir() == ["in.jsonl"]
        raise SystemExit(0)

    monkeypatch.setattr(AsyncLLM, "__init__", other_rank)
    table()
    with pytest.raises(SystemExit):
        batch("--distributed-executor-backend=external_launcher")
    assert os.listdir() == ["in.jsonl"]


@pytest.mark.parametrize(
    ("flags", "names", "cause"),
    [
        ([], {"source": "absent.csv"}, "does not exist"),
        ([], {"output": "in.jsonl"}, "is the input"),
        ([], {"output": "lines.jsonl"}, "no job has a record of it"),
        ([], {"output": "out.xlsx"}, "The output must be"),
        ([], {"source": "lines.jsonl", "output": "out.csv"}, "need a .jsonl output"),
        (["--chat"], {"source": "lines.jsonl"}, "--chat cannot be used"),
        (["--served-model-name=x"], {}, "--served-model-name cannot be used"),
        (["--template={promt}"], {}, "Did you mean 'prompt'"),
        (["--template={id}", "--prompt-column=id"], {}, "only one of"),
        (["--schema=absent.json"], {}, "Cannot read --schema"),
        (["--temperature=-1"], {}, "temperature"),
        (["--no-chat"], {"source": "lines.jsonl"}, "--no-chat cannot be used"),
        (["--no-chat", "--system-prompt=Hi"], {}, "--system-prompt cannot be used"),
        (["--delimiter=;"], {}, "--delimiter cannot be used"),
        (["--header-line=2", "--no-quotes"], {}, "--header-line, --no-quotes cannot be used"),
        (["--delimiter=ab"], {}, "--delimiter must be"),
        (["--query-column=q"], {}, "no column 'q'"),
        (["--overwrite", "--schema=lines.jsonl"], {"output": "lines.jsonl"}, "is the --schema"),
    ],
)
def test_mistakes_come_out_before_the_model_loads(batch, monkeypatch, flags, names, cause):
    monkeypatch.setattr(AsyncLLM, "__init__", lambda *_, **__: pytest.fail("It was loaded."))
    table()
    write([request("x", "/v1/completions", prompt="a")], "lines.jsonl")
    before, ran = files(), batch(*flags, **names)
    assert ran.status == 1 and cause in ran.said
    assert files() == before


def test_a_job_stored_in_version_1_resumes(batch, started, rows_of):
    """job_v1 is a job that broke off in mid-line. Never regenerate it: users have ones like it."""
    shutil.copytree(Path(__file__).with_name("job_v1"), ".", dirs_exist_ok=True)
    flags = (
        "--template={word}:",
        "--max-tokens=4",
        "--temperature=.5",
        "--seed=7",
        "--dtype=float32",
    )
    names = {"source": "input.csv", "output": "output.csv", "model": "model"}
    saved = rows_of("output.csv")[:3]
    ran = batch(*flags, **names)
    assert ran.status == 3 and "(3 from an earlier run): 5 succeeded, 1 failed" in ran.said
    assert ran.column("id") == list("123456") and all(row in ran.rows for row in saved)
    assert len(started) == 3 and ran.column("finish_reason").count("length") == 5

    record = Path("output.csv.job/job.json")
    record.write_text(record.read_text().replace('"version": 1', '"version": 99'))
    assert "has format version 99" in batch(*flags, **names).said
