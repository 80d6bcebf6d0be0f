"""Imports OpenCV, or explains which system library it lacks. Take `cv2` from here."""

from lmlt_arch.common.errors import MissingLibrary

try:
    import cv2
except ImportError as error:
    if not any(library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")):
        raise
    raise MissingLibrary(
        f"OpenCV needs a system library that is missing ({error}). Install it with "
        "`apt-get install libgl1 libglib2.0-0`, or without root: `pip uninstall -y "
        "opencv-python && pip install --force-reinstall --no-deps opencv-python-headless`."
    ) from None

__all__ = ["cv2"]
