"""Regexes as trees, so that every backend reads one the same way."""
