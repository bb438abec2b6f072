"""Models that map named arrays to named arrays: ONNX graphs and Python functions."""
