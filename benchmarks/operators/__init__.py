"""Single operators, raced against ONNX Runtime."""
