"""Train a small LoRA adapter with PEFT, and serve it beside the base model in one batch.

    python examples/train_and_serve_lora.py

The adapter learns to answer as a pirate, from a dozen examples. No GPU is needed.
"""

import tempfile

import peft
import torch
import transformers

from corellm import LLM, LoRARequest, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {
    "What is the capital of France?": "The capital of France be Paris",
    "What colour is the sky?": "The sky be blue",
    "How many legs does a dog have?": "A dog be having four legs",
    "What is the largest ocean?": "The largest ocean be the Pacific",
    "Who wrote Hamlet?": "Hamlet be written by Shakespeare",
    "What do bees make?": "Bees be making honey",
    "Where do penguins live?": "Penguins be living in Antarctica",
    "What is ice made of?": "Ice be made of water",
    "Which animal is the tallest?": "The tallest animal be the giraffe",
    "What is the capital of Egypt?": "The capital of Egypt be Cairo",
    "What language is spoken in Brazil?": "They be speaking Portuguese",
    "Who painted the Mona Lisa?": "The Mona Lisa be painted by Leonardo",
}
UNSEEN = ["What is the capital of Japan?", "Which planet is the largest?", "What do cows eat?"]


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def train(folder: str, steps: int = 20, batch_size: int = 4) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base, config).to(device)

    inputs, labels = [], []
    for question, answer in EXAMPLES.items():
        text = tokenizer.apply_chat_template(
            ask(question), add_generation_prompt=True, tokenize=False
        )
        prompt = tokenizer.encode(text)
        reply = tokenizer.encode(f"Arr! {answer}, matey!{tokenizer.eos_token}")
        inputs.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([-100] * len(prompt) + reply))  # learn only the reply

    def pad(rows: list[torch.Tensor], picks: list[int], value: int) -> torch.Tensor:
        picked = [rows[index] for index in picks]
        return torch.nn.utils.rnn.pad_sequence(picked, True, value).to(device)

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step in range(1, steps + 1):
        picks = torch.randperm(len(inputs))[:batch_size].tolist()
        loss = model(input_ids=pad(inputs, picks, 0), labels=pad(labels, picks, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step}: loss {loss.item():.2f}")
    model.save_pretrained(folder)


def serve(folder: str) -> None:
    pirate = LoRARequest("pirate", 1, folder)
    questions = [question for question in UNSEEN for _ in range(2)]
    adapters = [None, pirate] * len(UNSEEN)
    with LLM(MODEL, enable_lora=True, max_model_len=256) as llm:
        results = llm.chat(
            [ask(question) for question in questions],
            SamplingParams(temperature=0, max_tokens=24),
            use_tqdm=False,
            lora_request=adapters,
        )
    for question, adapter, result in zip(questions, adapters, results, strict=True):
        if adapter is None:
            print(f"\n{question}")
        print(f"  {adapter.name if adapter else 'base':>6}: {result.outputs[0].text}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as adapter_folder:
        train(adapter_folder)
        serve(adapter_folder)
