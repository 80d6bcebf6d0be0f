"""Reading, recognising and exporting checkpoints."""
