"""Models fitted to every user-item pair, observed or not."""
