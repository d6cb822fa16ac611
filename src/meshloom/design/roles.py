"""What a name in an RDU's phase says of its bearer. The mappers give these names, and the models read them.

A product's buffers and nets also start with the letter of their operand: A, B or C.
"""

LINES = " lines"
"""Ends the name of a line buffer. In that of a window that fills one, or a held copy, it follows the operand's."""
STORE_PREFIX = "store "
"""Starts the name of a product's store, and of each copy of a small operand that the store holds."""
RESULT_PREFIX = "out"
"""Starts the name of each window that a pipeline of rows writes."""
