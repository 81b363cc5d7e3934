"""Entity texts as terms and vectors, and the text model."""
