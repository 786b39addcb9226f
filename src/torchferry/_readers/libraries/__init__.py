"""A reader for each library whose arrays say more than a protocol can."""
