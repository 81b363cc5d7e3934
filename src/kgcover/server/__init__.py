"""The HTTP server behind `kgcover serve`: web pages and a JSON API for the live release."""
