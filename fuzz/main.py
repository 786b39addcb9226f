"""The entry point of `make fuzz`."""

import sys

import atheris

from fuzz.cases import check

if __name__ == "__main__":
    atheris.Setup(sys.argv, atheris.instrument_func(lambda data: check(data)))
    atheris.Fuzz()
