"""The object behind ``pytensor.function``: its inputs, its state, and the entry of each call."""
