"""Data checks and exchangeability tests, with Great Expectations."""
