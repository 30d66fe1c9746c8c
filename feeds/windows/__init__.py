"""Cutting arrays with a sliding window, and putting the pieces back together."""
