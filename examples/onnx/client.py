"""Calls the ensemble with Triton's own client: python client.py [HOST:PORT]"""

import sys

import numpy as np
import tritonclient.http as triton

TEXTS = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose."]

client = triton.InferenceServerClient(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:3000")
text = triton.InferInput("text", [len(TEXTS)], "BYTES")
text.set_data_from_numpy(np.array(TEXTS, dtype=object))
embeddings = client.infer("embed", [text]).as_numpy("embedding")
for other, similarity in zip(TEXTS, embeddings @ embeddings[0], strict=True):
    print(f"{similarity:.3f}  {other}")
