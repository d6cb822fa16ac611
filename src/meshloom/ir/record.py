"""The base of every stored record."""

import msgspec


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Immutable and serialisable."""


class Node(Record, tag=str.lower, tag_field="node", frozen=True):
    """A record that is one member of a union."""
