"""The options as release 0.1 pickled them in a Collate."""

from collections import namedtuple

Options = namedtuple("Options", "dtypes pad fill_value copy device pin_memory named")
