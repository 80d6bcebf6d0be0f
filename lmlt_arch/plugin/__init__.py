"""Everything that touches BasicSR."""
