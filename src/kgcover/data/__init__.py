"""The batch store, and triples and queries as ids."""
