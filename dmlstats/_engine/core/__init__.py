"""The generator protocol of algorithms, resource limits, progress and content hashes."""
