"""The pure scheduler: events in, plans out. No clock, asyncio, tokenizer or protobuf."""
