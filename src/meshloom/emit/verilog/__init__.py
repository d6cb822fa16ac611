"""Verilog for a CGRA: the fabric from the target alone, the design as data, and a testbench."""

from meshloom.emit.verilog.folder import fabric, files

__all__ = ["fabric", "files"]
