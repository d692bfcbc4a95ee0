"""The transformer stack, KV caches, streaming convolutions and the sampler, written once for all models."""
