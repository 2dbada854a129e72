#!/usr/bin/env python3
"""Draw docs/h100.svg from the table in docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([\d.]+B) \| `([\w-]+)`[^|]*\| ([\d,]+) \| ([\d,]+)( †|)", re.MULTILINE)

rows = ROW.findall((DOCS / "performance.md").read_text())
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "corellm", "font.size": 9})
models = list(dict.fromkeys(model for model, *_ in rows))
figure, panels = plt.subplots(1, len(models), figsize=(9, 3.4), sharex=True, layout="constrained")
for model, panel in zip(models, panels, strict=True):
    own = [row[1:] for row in rows if row[0] == model]
    ratios = [
        int(ours.replace(",", "")) / int(theirs.replace(",", "")) for _, ours, theirs, _ in own
    ]
    bars = panel.barh([name + mark for name, _, _, mark in own], ratios, color="#3b6ea5")
    panel.bar_label(bars, [f"{ratio:.2f} ×" for ratio in ratios], padding=3)
    panel.axvline(1, color="black", linewidth=1, linestyle="--")
    panel.set(title=f"Qwen3-{model}'s shapes, one H100", xlabel="tokens per second, vLLM = 1")
    panel.invert_yaxis()
    panel.margins(x=0.15)
    panel.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "h100.svg", metadata={"Date": None, "Creator": None})
