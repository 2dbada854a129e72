"""Label a dataset's rows on a Ray cluster: python ray_data.py [MODEL]

It joins the cluster in RAY_ADDRESS, or else starts one on this machine.
"""

import sys
from typing import Any

import ray

from corellm.batch.ray import EngineProcessorConfig, build_processor

REVIEWS = [
    "The kettle boils fast and looks lovely.",
    "It broke on the second day. Awful.",
    "Far too long to read. " * 200,
]


def ask(row: dict[str, Any]) -> dict[str, Any]:
    question = f"Review: {row['item']}\nIs this review positive or negative?"
    return {
        "messages": [{"role": "user", "content": question}],
        "sampling_params": {
            "temperature": 0,
            "structured_outputs": {"choice": ["positive", "negative"]},
        },
    }


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    config = EngineProcessorConfig(
        model_source=model,
        engine_kwargs={"max_model_len": 256},
        should_continue_on_error=True,
    )
    processor = build_processor(
        config,
        preprocess=ask,
        postprocess=lambda row: {"item": row["item"], "label": row["generated_text"]},
    )
    for row in processor(ray.data.from_items(REVIEWS)).iter_rows():
        print(f"{row['item']:.40} -> {row['__inference_error__'] or row['label']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
