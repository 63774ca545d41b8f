"""Python imports this as it starts, so every process under `python tests/mock_gpu` gets the mock."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

import mock_gpu

mock_gpu.install()
