"""Runs `basicsr` as a process. It changes global settings, which `main` leaves alone."""

import faulthandler
import gc
import os
import sys
import traceback
import warnings
from contextlib import suppress
from typing import NoReturn

from lmlt_arch.cli import INTERRUPTED, main
from lmlt_arch.common.errors import USER_CODE_PATHS


def run() -> NoReturn:
    faulthandler.enable(2)  # a crash in native code would otherwise end without a word
    # Pillow's, for any photo of 90 megapixels, and torch's, for BasicSR's SwinIR.
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming")
    # Inductor's, for the FFT loss: the transform stays in the graph, as a call of the library.
    warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
    os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder prints a page of its settings
    try:
        status = main()
    except (Exception, SystemExit) as error:
        if not _left_a_job():
            raise
        if isinstance(error, Exception):
            traceback.print_exc()
        status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
    # Files are already cleared away. A usual exit would wait for an abandoned encoder, or for NCCL.
    if status == INTERRUPTED or _left_a_job():
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    # Python's last collections take 0.3 s over torch's objects. Only users' code may need them.
    if not USER_CODE_PATHS:
        gc.freeze()
    sys.exit(status)


def _left_a_job() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())
