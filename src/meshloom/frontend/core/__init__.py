"""What both languages share: building a function from a program, and tidying it for the mappers."""
