"""Upscales arrays, image files and videos."""
