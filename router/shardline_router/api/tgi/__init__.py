"""The native routes of Text Generation Inference."""
