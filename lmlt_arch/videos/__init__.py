"""Video files to pixels and back. All but `formats` need PyAV, from the `video` extra."""
