#!/usr/bin/env bash
# Runs the transformers tests on the other supported versions, each installed under build/.
set -euo pipefail
cd "$(dirname "$0")/.."

run_on() {
  local folder=$PWD/build/transformers-$1
  [ -d "$folder" ] || pip install -q --no-warn-conflicts --target "$folder" "transformers==$1"
  echo "transformers $1"
  # Plugins of the newer packages underneath would import modules that these lack.
  PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$folder python -m pytest -p xdist -q "${@:2}"
}

run_on 4.44.2 tests/test_legacy.py -k cache_position
run_on 4.57.6 tests/hf tests/test_legacy.py -n 2
run_on 5.17.0 tests/hf tests/test_legacy.py -n 2
