"""What is settled or refused before a run."""
