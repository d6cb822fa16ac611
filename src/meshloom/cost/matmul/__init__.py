"""The model of a product on an RDU."""
