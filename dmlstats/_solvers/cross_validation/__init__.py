"""Assignment of rows to folds, and scheduling of many fits in shared passes."""
