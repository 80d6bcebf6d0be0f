"""The names of the precisions, apart from torch so that `--help` can list them."""

PRECISION_NAMES = ("float32", "bfloat16", "float16")
AUTO = "auto"  # float16 for an 8-bit result on CUDA, and otherwise float32
