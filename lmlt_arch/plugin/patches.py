"""The two changes to BasicSR 1.4.2 that last as long as the process."""

import importlib
import importlib.util
import sys
from typing import Any

_REMOVED = "torchvision.transforms.functional_tensor"


def make_importable() -> None:
    importlib.import_module("lmlt_arch.images.opencv")  # it explains a missing system library
    # BasicSR takes one function from this module, and torchvision still has it under this name.
    if _REMOVED not in sys.modules and importlib.util.find_spec(_REMOVED) is None:
        sys.modules[_REMOVED] = importlib.import_module("torchvision.transforms.functional")


def teach_srmodel_fft_loss() -> None:
    """Upstream's `SRModel` ignores `fft_opt`. This one replacement lasts, for scripts that import
    the package and call BasicSR's pipeline themselves."""
    from basicsr.losses import build_loss
    from basicsr.models.sr_model import SRModel

    upstream = SRModel.init_training_settings
    if "fft_opt" in upstream.__code__.co_consts:  # a fork that reads the key itself
        return

    def init_training_settings(self: Any) -> None:
        upstream(self)
        section = self.opt["train"].get("fft_opt")
        if not section or type(self).optimize_parameters is not SRModel.optimize_parameters:
            return
        pixel, fft, reduce = self.cri_pix, build_loss(section), self.reduce_loss_dict
        terms = {}

        def both(output: Any, gt: Any) -> Any:
            terms["l_freq"] = fft(output, gt)
            terms["l_pix"] = pixel(output, gt) if pixel else 0 * terms["l_freq"]
            return terms["l_pix"] + terms["l_freq"]

        self.cri_pix, self.reduce_loss_dict = both, lambda losses: reduce(losses | terms)

    SRModel.init_training_settings = init_training_settings
