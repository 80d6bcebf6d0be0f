"""Errors, files and pictures: what every layer above needs."""
