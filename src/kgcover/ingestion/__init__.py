"""Adding triples, names and review decisions to a workspace."""
