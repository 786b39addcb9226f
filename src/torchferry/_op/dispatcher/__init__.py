"""The operators that torch's dispatcher knows, and their way through each transform."""
