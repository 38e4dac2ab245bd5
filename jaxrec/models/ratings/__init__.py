"""Models that predict ratings. Each also learns from implicit feedback."""
