"""Structural tags: text whose marked parts must match schemas."""
