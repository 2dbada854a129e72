"""Masks of JSON schemas, computed once for each state and shared by all requests."""
