"""A trained network at another scale, or with more blocks, without training."""
