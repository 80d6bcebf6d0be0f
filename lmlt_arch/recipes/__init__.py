"""The published sizes, recipes and scores, and the option files made from them."""
