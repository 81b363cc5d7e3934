"""Knowledge graph embedding models: training, warm start, scoring and PyKEEN conversion."""
