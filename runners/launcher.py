"""The installed `prunelab` command. The wheel ships this file as `prunelab/__init__.py`.

The flat tree lies beside it there, and goes on the path just as it does for `python main.py`.
"""

import importlib
import sys
from pathlib import Path


def launch() -> int:
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    return int(importlib.import_module("main").main())
