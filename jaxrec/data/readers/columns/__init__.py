"""Assigning roles (user, item, time, value, event, session) to the columns of a table."""
