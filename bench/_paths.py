"""Importing this lets a benchmark use the tests' brokers, clusters and cost-free models."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
