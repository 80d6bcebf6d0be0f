"""The joint with BasicSR: registering our classes, patching it, and installing into its forks."""
