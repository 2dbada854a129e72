"""What `LLM` and `AsyncLLM` share: prompts to requests, and updates to results. Private."""
