"""LMLT and ESCANet for BasicSR. Importing this registers them, and `FFTLoss`, with BasicSR.

The names in `__all__` and `lmlt_arch.cli.main` are the public interface. The rest may change.
"""

# First, so that a missing system library is explained before anything else imports OpenCV.
from lmlt_arch import plugin  # noqa: F401

# isort: split
from lmlt_arch.api import load, register_spandrel, upscale
from lmlt_arch.archs.escanet_arch import ESCANet
from lmlt_arch.archs.lmlt_arch import LMLT
from lmlt_arch.plugin.loss import FFTLoss
from lmlt_arch.plugin.registration import register as _register
from lmlt_arch.plugin.run.replacements import teach_srmodel_fft_loss as _teach_srmodel_fft_loss

__all__ = ["LMLT", "ESCANet", "FFTLoss", "load", "register_spandrel", "upscale"]

_register()
_teach_srmodel_fft_loss()
