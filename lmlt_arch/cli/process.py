"""`basicsr` as a process of its own, which may do what `main` may not do to a host program."""

import os
import sys
import warnings
from contextlib import suppress
from typing import NoReturn

from lmlt_arch.cli import INTERRUPTED, main


def run() -> NoReturn:
    # Pillow's, for any photo of 90 megapixels, and torch's, for BasicSR's SwinIR.
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming")
    status = main()
    if status == INTERRUPTED:
        # Files are already cleared away. A usual exit would wait for an abandoned encoder.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
