"""Loading weights, the tuned path, upscaling and export."""
