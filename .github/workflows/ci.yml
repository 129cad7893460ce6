name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      RINGREDUCE_WERROR: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install PyTorch without CUDA, and an ssh server
        run: |
          make .venv/.created
          .venv/bin/python -m pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
          sudo apt-get update
          sudo apt-get install --yes openssh-server iproute2
      - run: make lint
      # The tests on several hosts make network namespaces, which takes root.
      - run: sudo --preserve-env=RINGREDUCE_WERROR make test-all

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel==4.4.0 --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl
