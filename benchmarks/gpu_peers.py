#!/usr/bin/env python3
"""Time vLLM and then corellm on one GPU, in one run; print a JSON line for each workload.

    python benchmarks/gpu_peers.py --model models/qwen3-0.6b --vllm FOLDER

FOLDER holds vLLM's packages. Without it, only corellm runs. Each engine is three processes: one for
most workloads, one with LoRA enabled, and a server. vLLM's take minutes to start, so they start
together, each with a KV pool that its workloads never fill, and are timed one after another.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).parent
PLAIN = ["single", "short", "nucleus", "guided", "prefix", "batch", "prefill"]
SERVERS = {
    "corellm": ["corellm", "serve"],
    "vllm": ["vllm.entrypoints.openai.api_server", "--model"],
}
Job = tuple[Callable[[], None], Callable[[], None]]  # wait until it is ready; time it and end it


class Engine:
    def __init__(self, name: str, model: str, packages: str | None = None) -> None:
        self.name, self.model, self.processes = name, model, []
        self.env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
        self.env |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
        self.env |= {"PYTHONPATH": packages} if packages else {}

    def _start(self, *arguments: object, stdout: object) -> subprocess.Popen:
        command = [sys.executable, *map(str, arguments)]
        options = {"stdin": subprocess.PIPE, "text": True, "start_new_session": True}
        self.processes.append(subprocess.Popen(command, stdout=stdout, env=self.env, **options))
        return self.processes[-1]

    def offline(self, names: list[str], options: dict[str, float]) -> Job:
        flags = "--engine", self.name, "--model", self.model, "--engine-args", json.dumps(options)
        process = self._start(
            HERE / "workloads.py", *flags, "--wait", *names, stdout=subprocess.PIPE
        )
        results = (line for line in process.stdout if line.startswith('{"engine"'))

        def run() -> None:
            with suppress(BrokenPipeError):
                print(file=process.stdin, flush=True)
            for _ in names:
                print(next(results, f"{self.name} failed\n"), end="", flush=True)
            _end(process)

        return lambda: next(results, None), run

    def server(self, port: int, options: dict[str, float]) -> Job:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        flags += "--host=127.0.0.1", f"--port={port}", "--max-model-len=4096"
        command = "-m", *SERVERS[self.name], self.model, "--served-model-name=m", *flags
        process = self._start(*command, stdout=subprocess.DEVNULL)

        def wait() -> None:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    return
                time.sleep(0.2)

        def run() -> None:
            load = [sys.executable, HERE / "serve_load.py", "--model=m", f"--port={port}"]
            figures = subprocess.run(load, stdout=subprocess.PIPE, check=False).stdout or "{}"
            print(json.dumps({"engine": self.name} | json.loads(figures)), flush=True)
            _end(process)

        return wait, run


def _end(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _run(*jobs: Job) -> None:
    for wait, _ in jobs:
        wait()
    for _, run in jobs:
        run()
    time.sleep(1)  # for the GPU's memory to come back


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--vllm", metavar="FOLDER")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    ours, theirs = Engine("corellm", args.model), Engine("vllm", args.model, args.vllm)

    def pool(gib: int) -> dict[str, float]:
        return {"kv_cache_memory_bytes": gib * 2**30, "gpu_memory_utilization": 0.1}

    try:
        if args.vllm:
            plain, lora = theirs.offline(PLAIN, pool(30)), theirs.offline(["lora"], pool(12))
            _run(plain, lora, theirs.server(args.port + 1, pool(12)))
        _run(ours.offline([*PLAIN, "penalties", "stops"], {}))
        _run(ours.offline(["lora"], {}))
        _run(ours.server(args.port, {}))
    finally:
        for process in ours.processes + theirs.processes:
            if process.poll() is None:
                _end(process)


if __name__ == "__main__":
    main()
