"""The kernels of DBSCAN: radius searches that store no neighbors, and union-find."""
