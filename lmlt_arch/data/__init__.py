"""The data sets of a run, and downloading and preparing their files."""
