"""Fixtures for the GCS emulator."""
