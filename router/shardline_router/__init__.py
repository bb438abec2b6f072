"""The router: one asyncio process that speaks HTTP and plans every step. It holds no tensors."""
