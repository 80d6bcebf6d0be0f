"""From finished tests to a table and a plot."""
