"""The report row and its forms."""

SCHEMA = 1
"""The version of every JSON object that a command prints."""
