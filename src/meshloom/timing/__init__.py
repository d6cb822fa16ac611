"""The analytical model."""
