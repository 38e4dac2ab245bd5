"""Interaction data, and the functions that read, filter, split and batch it. This package does not import JAX."""
