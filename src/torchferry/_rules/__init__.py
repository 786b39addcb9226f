"""The rules that every path follows. Each has one owner here."""
