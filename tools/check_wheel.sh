#!/usr/bin/env bash
# Installs a wheel in a fresh environment outside the checkout, and runs the demo natively.
set -euo pipefail
wheel=$(realpath "$1")
torch=$(grep '^torch==' "$(dirname "$0")/../requirements-demo.txt")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

size=$(stat -c %s "$wheel")
echo "$(basename "$wheel"): $size bytes"
((size < 10000000))
auditwheel show "$wheel"

python -m venv env
env/bin/pip install -q --no-compile "$torch" "$wheel"
PYMASK_BACKEND=native env/bin/python -m pymask | tee demo.txt
grep -q '^native: .* equal to the fallback' demo.txt
if [[ -z ${TORCH_CUDA_ARCH_LIST:-} ]]; then
  grep -qF "['sm_75', 'sm_80', 'sm_90', 'sm_100', 'sm_120', 'compute_120']" demo.txt
fi
for arch in $(grep -oE '[0-9]+\.[0-9]' <<<"${TORCH_CUDA_ARCH_LIST:-}"); do
  grep -q "'sm_${arch/./}" demo.txt
done
