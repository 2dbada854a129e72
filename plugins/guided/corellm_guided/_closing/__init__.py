"""`close_on_length`: ends a JSON document within its token budget."""
