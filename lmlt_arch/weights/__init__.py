"""Finds and loads networks. loading.py is the entry point."""
