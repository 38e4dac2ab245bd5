"""Writes a benchmark's results as JSON, with a description of the machine."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def write_results(path: Path, results: Any) -> None:
    machine = {"cores": os.cpu_count(), "python": platform.python_version(), "jax": version("jax")}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "results": results}, indent=2) + "\n")
