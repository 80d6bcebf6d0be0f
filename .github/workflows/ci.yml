# The checks are the scripts in .ci/, which also run on your own machine.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  PIP_NO_CACHE_DIR: "1" # torch for CUDA would fill a runner's disk twice

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/lint

  quick:
    name: quick (${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.torch }} torch)
    needs: lint
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.10", torch: oldest }
          - { os: ubuntu-24.04, python: "3.13", torch: newest }
          - { os: windows-2025, python: "3.11", torch: newest }
          - { os: macos-15, python: "3.12", torch: newest }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.torch == 'oldest'
        run: echo "PIP_CONSTRAINT=$PWD/.ci/oldest-torch.txt" >> "$GITHUB_ENV"
      - run: .ci/quick

  slow:
    needs: lint
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11" # `make runtimes` needs 3.12 or earlier
      - run: .ci/slow

  wheels:
    needs: lint
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install build cibuildwheel==4.4.0
      - run: python -m cibuildwheel --output-dir dist
      - run: python tools/check_wheel.py dist/*.whl
      - if: matrix.os == 'ubuntu-24.04'
        run: python -m build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.os }}
          path: dist/
          if-no-files-found: error
