"""Inputs made on the fly from clean photos. docs/photos.md describes the keys."""
