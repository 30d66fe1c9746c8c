"""Clusters to run jobs on, real and simulated, and the way to submit to them."""
