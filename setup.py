"""Builds the C core. All other settings are in pyproject.toml."""

import sys
import tempfile
from glob import glob
from pathlib import Path
from typing import ClassVar

import numpy
from setuptools import Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, PlatformError

REMEDIES = {
    "linux": "Run `apt install gcc python3-dev` or `dnf install gcc python3-devel`.",
    "darwin": "Run `xcode-select --install`.",
    "win32": 'Install the Visual Studio Build Tools, with "Desktop development with C++".',
}


class Build(build):
    # pip prints all that a failed build did, so the step that can fail goes first.
    sub_commands: ClassVar = sorted(build.sub_commands, key=lambda step: step[0] != "build_ext")


class BuildCore(build_ext):
    def build_extension(self, extension: Extension) -> None:
        self.require_compiler()
        is_msvc = self.compiler.compiler_type == "msvc"
        extension.extra_compile_args = ["/std:c11"] if is_msvc else ["-O3", "-fvisibility=hidden"]
        super().build_extension(extension)

    def require_compiler(self) -> None:
        """Compile a trial file, since macOS has a `cc` even where no compiler is installed."""
        with tempfile.TemporaryDirectory() as folder:
            trial = Path(folder, "trial.c")
            trial.write_text("#include <Python.h>\n")
            try:
                self.compiler.compile([str(trial)], output_dir=folder)
            except (CCompilerError, PlatformError, OSError):
                need = "error: Building torchferry needs a C compiler and Python's headers."
                sys.exit(f"{need} {REMEDIES.get(sys.platform, '')}")


setup(
    cmdclass={"build": Build, "build_ext": BuildCore},
    ext_modules=[
        Extension(
            "torchferry._native.core",
            sources=sorted(glob("src/torchferry/_native/**/*.c", recursive=True)),
            depends=sorted(glob("src/torchferry/_native/**/*.h", recursive=True)),
            include_dirs=[numpy.get_include()],
        )
    ],
)
