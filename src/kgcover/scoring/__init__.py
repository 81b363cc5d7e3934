"""Candidate logits from the embedding model and from graph and text features of a query."""
