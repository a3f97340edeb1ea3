"""The bundled data files. They install as `dmlstats._datasets`; see `dmlstats.datasets`."""
