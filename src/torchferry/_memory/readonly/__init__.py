"""Shares read-only memory with torch, copy on write.

`sharing` chooses between two mechanisms. `file_map` has the kernel copy single pages of a mapped
file. `write_hook` has torch copy a whole storage, and serves any memory.
"""
