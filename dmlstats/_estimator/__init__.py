"""What all estimators share: the scikit-learn contract, nested fits and serialization."""
