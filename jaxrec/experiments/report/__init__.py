"""Results of experiments as tables, plots and HTML."""
