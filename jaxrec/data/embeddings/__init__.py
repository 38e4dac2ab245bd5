"""Dense item vectors: embedding text, and preparing vectors for training."""
