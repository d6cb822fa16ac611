"""The families that a target file may name."""

from meshloom.target.cgra import Cgra
from meshloom.target.rdu import Rdu
from meshloom.target.tensix import Tensix

AnyTarget = Rdu | Tensix | Cgra
