"""What it takes to import BasicSR 1.4.2 on today's libraries."""

import importlib
import importlib.util
import sys
import warnings

_REMOVED = "torchvision.transforms.functional_tensor"


def import_basicsr() -> None:
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        if not any(
            library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")
        ):
            raise
        raise ImportError(
            f"OpenCV needs a system library that is missing ({error}). Install it with "
            "`apt-get install libgl1 libglib2.0-0`, or without root: `pip uninstall -y "
            "opencv-python && pip install --force-reinstall --no-deps opencv-python-headless`."
        ) from None
    # BasicSR takes one function from this module, and torchvision still has it under this name.
    if _REMOVED not in sys.modules and importlib.util.find_spec(_REMOVED) is None:
        sys.modules[_REMOVED] = importlib.import_module("torchvision.transforms.functional")
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming")  # from its SwinIR
    importlib.import_module("basicsr")
