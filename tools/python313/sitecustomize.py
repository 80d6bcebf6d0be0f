"""Lets BasicSR 1.4.2 build, unedited, on Python 3.13 and later. Put this folder on PYTHONPATH.

Its setup.py expects `exec` to create the local variable `__version__`, which Python no longer
does. This sets that variable when the function opens its version file.
"""

import sys
from typing import Any


def _supply_version(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[0] == "basicsr/version.py":
        frame = sys._getframe(1)
        if frame.f_code.co_name == "get_version":
            frame.f_locals["__version__"] = "1.4.2"


sys.addaudithook(_supply_version)
