"""Gives a trained network another scale, or more blocks, without training."""
