"""Importing torch and DeepSpeed only once the flags are known to be good, and quickly."""

import gc
import importlib
import sys
from contextlib import redirect_stdout
from types import ModuleType


def import_heavy(name: str) -> ModuleType:
    """What these imports make lives to the end, and the garbage collector would walk it again and again."""
    if name not in sys.modules:
        gc.disable()
        with redirect_stdout(sys.stderr):  # DeepSpeed's log goes wherever standard output led at its import
            importlib.import_module(name)
        gc.freeze()
        gc.enable()
    return sys.modules[name]
