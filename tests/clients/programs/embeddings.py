"""fastembed embeds sentences."""

import json

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

NAME = "Xenova/all-MiniLM-L6-v2"  # which the other tests download too
TextEmbedding.add_custom_model(NAME, PoolingType.MEAN, True, ModelSource(hf=NAME), dim=384)
sentences = ["A cat sat on the mat.", "Compilers turn graphs into loops, and loops into code.", "Hello"]
print(json.dumps([vector.tolist() for vector in TextEmbedding(NAME).embed(sentences, batch_size=2)]))
