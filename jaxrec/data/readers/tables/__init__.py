"""Reading tables of events with DuckDB."""
