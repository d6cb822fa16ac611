"""Verilog for a CGRA: the fabric from the target alone, the design as data, and a testbench."""

from meshloom.emit.verilog.folder import fabric, files, synthesis_script

__all__ = ["fabric", "files", "synthesis_script"]
