"""The `Feed` that users hold, and the calls that start one."""
