"""What runs on NVIDIA GPUs: Triton kernels for inference and for training, and CUDA graphs.

Pass a kernel's `stream` by position, since Triton reserves that keyword.
"""
