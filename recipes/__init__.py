"""End-to-end recipes. Each stands on `common` alone, and none imports another."""

import sys
from pathlib import Path

# `python -m` searches the working folder first, where a stray common.py would shadow the real package.
if "common" not in sys.modules:
    sys.path.insert(0, str(Path(__file__).parent.parent))
    try:
        import common  # noqa: F401
    finally:
        del sys.path[0]
