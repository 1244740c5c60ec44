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
  check:
    name: ${{ matrix.command }} (${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.12", command: make lint }
          - { python: "3.12", command: make docs }
          - { python: "3.12", command: make test }
          - { python: "3.12", command: make test-twin }
          - { python: "3.12", command: make test-sanitized }
          - { python: "3.11", command: make test-all }
          - { python: "3.11", command: .ci/install }
    env:
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/  # the build without CUDA
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # .ci/install clones the checkout
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}

  wheels:
    name: wheel (${{ matrix.os }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "cibuildwheel>=4,<5" && cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl
