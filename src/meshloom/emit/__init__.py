"""Code for the chip."""
