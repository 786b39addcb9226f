"""Builds the C core. All other settings are in pyproject.toml."""

import sys
from glob import glob

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "torchferry._native.core",
            sources=sorted(glob("src/torchferry/_native/**/*.c", recursive=True)),
            depends=sorted(glob("src/torchferry/_native/**/*.h", recursive=True)),
            include_dirs=[numpy.get_include()],
            extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fvisibility=hidden"],
        )
    ]
)
