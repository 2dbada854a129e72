"""Runs the command that follows LOG, asks it for a completion, stops it, and prints the outcome."""

import json
import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil

log = Path(sys.argv[1])
with log.open("w") as file:
    process = subprocess.Popen(sys.argv[2:], stdout=file, stderr=file)
try:
    while not (found := re.search(r"serving at (http://127.0.0.1:\d+)", log.read_text())):
        assert process.poll() is None, log.read_text()
        time.sleep(0.1)
    body = json.dumps({"prompt": ["One", "Two"], "seed": 3, "max_tokens": 8}).encode()
    headers = {"Content-Type": "application/json"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    answer = opener.open(urllib.request.Request(f"{found[1]}/v1/completions", body, headers))
    texts = [choice["text"] for choice in json.load(answer)["choices"]]
    metrics = opener.open(f"{found[1]}/metrics").read().decode()
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    status = process.wait(60)
    left = [p.pid for p in psutil.wait_procs(family, 20)[1] if p.status() != psutil.STATUS_ZOMBIE]
    print(json.dumps({"texts": texts, "metrics": metrics, "status": status, "left": left}))
finally:
    process.kill()
