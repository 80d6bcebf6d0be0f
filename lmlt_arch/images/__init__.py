"""Finds, reads and writes image files."""
