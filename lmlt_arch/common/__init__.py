"""Errors and atomic files: what every layer above needs."""
