"""What the processes tell each other. `make proto` generates the pb2 modules."""
