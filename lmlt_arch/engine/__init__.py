"""The fast path: one interface, and a file or folder for each back end."""
