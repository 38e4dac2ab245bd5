"""Whole runs: from a file and a config to a saved model and its reports."""
