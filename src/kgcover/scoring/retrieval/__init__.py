"""Candidate retrieval, which limits the entities that the reranker scores."""
