"""Flax Linen modules for sequence models.

A row of [B, L, D] activations may pack several sequences, called segments. The int32 [B, L] `segment_positions`
give each event's offset from the start of its segment, by which causal layers keep the segments apart.
"""
