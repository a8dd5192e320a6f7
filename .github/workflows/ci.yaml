name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test]
    env:
      CLUSTER: kind
      REQUIRE_CLUSTER: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # hack/tools fetches through it the pinned kind, kubectl, helm and linters.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # PyTorch and three nodes' copies of the images need more disk than a runner has free.
      - if: matrix.target == 'test'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make ${{ matrix.target }}
