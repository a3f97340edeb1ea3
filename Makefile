PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEER_VENV ?= $(VENV)-peers
INSTALL ?= $(BIN)/python -m pip install

# ARGS goes to pytest or to the benchmark runner: make bench ARGS="--job cov --shape 4Mx64"
.PHONY: demo test slow-test conformance soak hosts vectors lint docs bench

demo: $(VENV)/installed-demo
	$(BIN)/python docs/examples/flights_demo.py

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow" $(ARGS)

# The tests that compile all kernels for another target, or run whole notebooks and suites.
slow-test: $(VENV)/installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m slow $(ARGS)

# scikit-learn's own tests, on our classes. ARGS may name suites: make conformance ARGS=cluster
conformance: $(VENV)/installed-test
	$(BIN)/python -m tests.conformance $(ARGS)

soak: $(VENV)/installed-test
	DMLSTATS_SOAK_FITS=200 $(BIN)/python -m pytest -s tests/soak $(ARGS)

# Linux only, with iproute2 and openssl. All traffic stays inside new network namespaces.
hosts: $(VENV)/installed-test
	unshare --map-root-user --net $(BIN)/python -m pytest -s tests/hosts $(ARGS)

# The CPU kernels, sized for other processors. Each size has a separate cache.
VECTORS ?= AVX-512 AVX2 NEON
vectors: $(VENV)/installed-test
	for kind in $(VECTORS); do \
		cache=$$(mktemp -d); \
		DMLSTATS_VECTORS=$$kind NUMBA_CACHE_DIR=$$cache $(BIN)/python -m pytest -q \
			-p tests.devices.simd_width_plugin -k "not (cuda or CuPy or cluster or any_cpu)" \
			tests/*/test_*kernel*.py tests/stats tests/metrics $(ARGS); \
		status=$$?; rm -rf $$cache; [ $$status = 0 ] || exit $$status; \
	done

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning fails the build. The variable silences the theme's notice about MkDocs 2.
docs: $(VENV)/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

bench: $(VENV)/installed-bench $(PEER_VENV)/installed
	PEER_PYTHON=$(PEER_VENV)/bin/python $(BIN)/python -m benchmarks $(ARGS)

# For the peers that do not support Python 3.15 or scikit-learn 1.10.
$(PEER_VENV)/installed: pyproject.toml
	python=$$(ci/find_python.sh 3.14) && "$$python" -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/python -m pip install --quiet --group external-peers
	touch $@

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
