"""The fast path for inference, and the kernels for training.

This file does not import torch, so that `--help` can list the precisions quickly.
"""

import logging

PRECISION_NAMES = ("float32", "bfloat16", "float16")
AUTO = "auto"  # float16 for an 8-bit result on a GPU that gains from it, and otherwise float32
LOG = logging.getLogger("basicsr")  # outside a run, Python prints its warnings to standard error
