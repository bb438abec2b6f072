"""ONNX models: finding a graph, and reading its tensors."""
