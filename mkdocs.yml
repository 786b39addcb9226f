site_name: torchferry
site_description: Correct, fast crossings between PyTorch and NumPy
strict: true
nav:
  - Tour: index.md
  - From plain PyTorch: from-pytorch.md
  - Alternatives: alternatives.md
  - How to:
      - Convert arrays and tensors: conversion.md
      - Speed up a DataLoader: loaders.md
      - Build tensors and batches: building.md
      - Pad, join or stack fields: layouts.md
      - Train on tables: tables.md
      - Load epochs from files: batches.md
      - Collect the results: results.md
      - Share read-only memory: read-only.md
      - Read values under transforms: transforms.md
      - Make a NumPy function an op: numpy-op.md
      - Differentiate numerically: finite-differences.md
      - Save and pickle ops: saving.md
      - Use SciPy: scipy.md
      - Solve differential equations: odes.md
      - Use JAX: jax.md
      - Use Ray Data: ray.md
      - Combine torch and PyMC: pymc.md
      - Run PyTensor and PyMC: pytensor.md
  - Reference:
      - What each source gives: sources.md
      - When it copies: copies.md
      - Sharp edges and limits: sharp-edges.md
      - Global state: global-state.md
      - API: api.md
      - Benchmarks: benchmarks.md
      - Versions: versions.md
      - Architecture: architecture.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            docstring_section_style: list
            heading_level: 3
            show_overloads: false
            show_root_heading: true
            show_source: false
