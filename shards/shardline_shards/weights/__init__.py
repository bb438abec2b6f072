"""From a checkpoint's tensors to a backend's matrices."""
