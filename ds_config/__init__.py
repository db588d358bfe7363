"""The shipped DeepSpeed configs, as package data."""
