"""The engine: scheduler, KV cache, sampler and runner. Private."""
