"""Operators that are imported as the function bodies with which ONNX defines them."""

from tensmith.frontend.onnx.registry import by_function_body

by_function_body("CenterCropPad", "movement", fixed=("shape",))
by_function_body("GeGLU", "activation")
by_function_body("LinearAttention", "attention")
by_function_body("NegativeLogLikelihoodLoss", "reduction")
by_function_body("Pack", "quantization")
by_function_body("SoftmaxCrossEntropyLoss", "reduction")
by_function_body("Unpack", "quantization", fixed=("count",))
