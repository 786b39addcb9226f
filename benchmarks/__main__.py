"""Runs every benchmark, or those named, each in a process of its own."""

import pkgutil
import subprocess
import sys
from pathlib import Path

modules = pkgutil.iter_modules([str(Path(__file__).parent)])
known = [m.name.removeprefix("bench_") for m in modules if m.name.startswith("bench_")]
for name in sys.argv[1:] or known:
    if name not in known:
        sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(known)}.")
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"], check=True)
