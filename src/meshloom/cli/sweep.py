"""The sweep command."""

import click


@click.command()
def sweep() -> None:
    """Map every combination of some options and target fields."""
