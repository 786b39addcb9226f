name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    env:
      # The CPU build of torch, which is gigabytes smaller.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test

  # These leave out the linters, the simulated GPU and Ray, which the job above covers.
  other-systems:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    env:
      OMP_NUM_THREADS: "1"
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Keep PyTensor from using the runner's MinGW
        if: runner.os == 'Windows'
        run: echo "PYTENSOR_FLAGS=cxx=" >> "$GITHUB_ENV"
      - name: Install
        run: |
          python -m pip install uv
          echo ray > excluded.txt
          python -m uv pip install --system --excludes excluded.txt -e ".[test,nutpie]" torch==2.13.0
      - run: python -m torchferry
      - run: python -m pytest -q -n 2 --dist loadgroup -m "not slow and not gpu"
