"""Where the elements of a batch stand: padded, joined end to end, or stacked."""
