"""One file for each optimizer of ours."""
