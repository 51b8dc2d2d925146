"""In ONNX Runtime, where the classes that are written in Python live."""

from tensmith.ort.session import InferenceSession
from tensmith.ort.values import IOBinding, OrtDevice, OrtValue

Session = InferenceSession
