name: GPU check

# Not on pull requests: those would run strangers' code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    # docs/building.md lists what the runner needs.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 25
    steps:
      - uses: actions/checkout@v5
      - run: make gpu-check ARGS=tests
      - if: ${{ !cancelled() }}
        run: make gpu-check ARGS='sanitizers speed'
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-report
          path: gpu-report
