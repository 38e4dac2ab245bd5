"""Delimited text: splitting rows, detecting the dialect, and reading one history per line."""
