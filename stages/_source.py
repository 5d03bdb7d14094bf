"""Put the project's src/ directory first on sys.path.

A queued experiment runs in a copy of the project. It must not import the installed package.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))
