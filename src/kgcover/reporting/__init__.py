"""Status, pages and figures."""
