"""Helpers that know nothing of knowledge graphs: arrays, files, caching and parallelism."""
