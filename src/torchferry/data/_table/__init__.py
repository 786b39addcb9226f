"""Columns whose rows can be taken in any order, and the plan that gathers batches from them."""
