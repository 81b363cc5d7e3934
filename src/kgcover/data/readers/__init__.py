"""Readers that turn users' files and data frames into tables of triples."""
