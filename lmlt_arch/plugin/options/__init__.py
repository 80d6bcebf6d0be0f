"""From a file to checked options."""
