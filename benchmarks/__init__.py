"""Races Tensmith against ONNX Runtime and OpenVINO. Run it with `python -m benchmarks`."""
