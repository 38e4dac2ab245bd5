"""Shared parts of the models that learn a vector for each user and item."""
