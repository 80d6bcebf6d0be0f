"""What we add to the metrics of BasicSR."""
