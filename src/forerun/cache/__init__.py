"""Who holds what of a model's memory: KV pages, the prefix index, recurrent states and saved state."""
