"""Machine descriptions, capabilities and the resource graph."""
