"""How the ranks of one replica exchange tensors."""
