"""Our subclasses of BasicSR's models. The training step is in sr_model.py."""
