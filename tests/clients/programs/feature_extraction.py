"""optimum extracts features, with and without bound outputs."""

import json

from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

NAME = "Xenova/all-MiniLM-L6-v2"
sentences = ["A cat sat on the mat.", "Compilers turn graphs into loops."]
batch, features = AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, return_tensors="pt"), []
for bound in (False, True):
    model = ORTModelForFeatureExtraction.from_pretrained(
        NAME, subfolder="onnx", file_name="model.onnx", use_io_binding=bound
    )
    features.append(model(**batch).last_hidden_state.tolist())
print(json.dumps(features))
