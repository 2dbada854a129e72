"""Batch jobs: files of requests on one machine, and engines inside cluster frameworks."""
