"""One file for each optimizer of our own."""
