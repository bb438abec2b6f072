"""What a shard needs from a device besides the model's operations: copies, clocks and memory."""
