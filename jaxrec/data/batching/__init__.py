"""Conversion of histories to fixed-shape batches."""
