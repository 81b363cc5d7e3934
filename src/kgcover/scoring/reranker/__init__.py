"""The reranker network, which turns features into logits, and its training."""
