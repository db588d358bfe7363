"""The transformer, its token layout and KV cache, LoRA, NF4, and reading and writing weights."""
