"""Pixels and files in, larger ones out."""
