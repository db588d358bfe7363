"""Llama post-training from scratch: the model, its data, SFT and DPO loops, and decoding."""
