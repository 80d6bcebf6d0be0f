"""Preparing and downloading data sets."""
