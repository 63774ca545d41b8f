name: CPU tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      CUDA_HOME: /usr/local/cuda-13.0
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: ./.github/actions/nvcc
      - uses: mamba-org/setup-micromamba@v2
      - run: |
          PATH="$CUDA_HOME/bin:$PATH" .ci/run
