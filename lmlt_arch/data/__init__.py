"""Downloading and preparing data sets, and the forms that they are stored in."""
