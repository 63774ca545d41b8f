name: Install nvcc
description: Installs nvcc 13.0 under /usr/local/cuda-13.0.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        wget -q https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb -O /tmp/keyring.deb
        sudo dpkg -i /tmp/keyring.deb
        sudo apt-get update
        sudo apt-get install -y cuda-nvcc-13-0 cuda-cudart-dev-13-0
