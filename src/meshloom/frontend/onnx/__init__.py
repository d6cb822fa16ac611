"""ONNX models as networks of products and kernels."""

from meshloom.frontend.onnx.graph import read_onnx

__all__ = ["read_onnx"]
