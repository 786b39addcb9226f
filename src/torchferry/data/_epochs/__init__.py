"""`Batches`: where its rows come from, the order of an epoch, and the position in one."""
