"""The Tensix family."""

from typing import ClassVar

from meshloom.target.base import Target


class Tensix(Target, tag="tensix", frozen=True, kw_only=True):
    family: ClassVar[str] = "tensix"
