"""Kernels that apply fitted trees to rows: predictions, leaves and SHAP values."""
