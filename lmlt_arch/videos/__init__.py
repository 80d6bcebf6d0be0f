"""Reads and writes video. All files here but `formats` need PyAV, from the `video` extra."""
