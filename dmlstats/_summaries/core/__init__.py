"""Blocks, the summary protocol and summary combinators."""
