"""The report row and its forms."""
