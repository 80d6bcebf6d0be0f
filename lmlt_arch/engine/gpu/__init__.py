"""The Triton kernel for LMLT's window attention, and its back end."""
