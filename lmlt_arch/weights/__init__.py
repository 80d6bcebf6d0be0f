"""Finds, loads and exports networks. loading.py is the entry point."""
