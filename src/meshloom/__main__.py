"""`python -m meshloom` is the command line."""

from meshloom.cli import main

main()
