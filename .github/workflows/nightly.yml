name: torch nightly

# Private torch names change without notice. This finds out before a release of torch does.
on:
  schedule:
    - cron: "17 5 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/nightly/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      # A lower bound that names a development version lets pip take one of torch alone.
      - run: make pytest TORCH="'torch>=2.14.0.dev0'"
