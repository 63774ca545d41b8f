name: Other versions of torch

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        torch: [oldest, newest]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CUDA_HOME: /usr/local/cuda-13.0
      TORCH_CUDA_ARCH_LIST: "9.0"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: ./.github/actions/nvcc
      - run: PATH="$CUDA_HOME/bin:$PATH" make test-${{ matrix.torch }}-torch
