"""`corellm serve`: an OpenAI-compatible HTTP server. Private."""
