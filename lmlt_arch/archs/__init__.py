"""The two networks, each whole in one file that needs only torch."""
