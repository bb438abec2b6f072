"""How the ranks of one group exchange tensors."""
