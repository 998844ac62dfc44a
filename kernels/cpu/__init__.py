"""Runs a scheduled graph on NumPy's loops."""
