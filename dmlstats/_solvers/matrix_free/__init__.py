"""Methods that need only products of the design matrix with vectors."""
