"""Writes a network for other runtimes, and checks it in them before it is kept."""
