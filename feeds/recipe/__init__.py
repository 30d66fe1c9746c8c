"""A source and its stages, what may follow what, and a saved place in one."""
