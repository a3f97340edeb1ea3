"""Category encoding, imputation and polynomial features."""
