"""Class labels, decision scores and linear discriminant analysis."""
