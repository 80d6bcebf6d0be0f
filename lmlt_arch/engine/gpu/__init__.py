"""What runs on NVIDIA GPUs: Triton kernels for inference and for training, and CUDA graphs."""
