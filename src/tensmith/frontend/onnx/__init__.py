"""Reads ONNX models and turns them into graphs."""

from tensmith.frontend.onnx.files import ModelFile, read_model
from tensmith.frontend.onnx.importer import import_model

__all__ = ["ModelFile", "import_model", "read_model"]
