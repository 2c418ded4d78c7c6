"""Data that is not ours to publish: real transcripts, Grafana's schema and the Prometheus Operator's CRDs."""

import os
from pathlib import Path

REFERENCE = Path(os.environ.get("REFERENCE_DATA") or Path(__file__).parents[3] / "shared")
