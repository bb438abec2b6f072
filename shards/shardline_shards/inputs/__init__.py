"""From a step's message to the tensors of a forward pass."""
