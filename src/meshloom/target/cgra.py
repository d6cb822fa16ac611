"""The Cgra family."""

from typing import ClassVar

from meshloom.target.base import Target


class Cgra(Target, tag="cgra", frozen=True, kw_only=True):
    family: ClassVar[str] = "cgra"
