"""`corellm run-batch`: a file of rows through one engine, with nothing lost on the way."""
