"""Models as functions from named tensors to named tensors: what KServe and pipelines call."""
