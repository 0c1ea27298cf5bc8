"""Targets × seeds × settings, and the table of their results."""
