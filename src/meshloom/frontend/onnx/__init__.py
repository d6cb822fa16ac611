"""ONNX models as graphs of structured operations."""

from meshloom.frontend.onnx.graph import read_onnx

__all__ = ["read_onnx"]
