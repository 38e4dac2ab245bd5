"""Inference: the `Recommender`, batched top-k ranking, generation, saving and export."""
