"""From an option file to one typed object."""
