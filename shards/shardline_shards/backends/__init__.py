"""The few fused operations that a model is written in, once per kind of device."""
