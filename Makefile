PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN = $(VENV)/bin
# pip compiles nothing here, and without cached bytecode every import of PyTorch and TensorFlow takes 20 s more.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-slow test-oldest docs lint

demo: $(VENV)/.installed
	$(BIN)/transplant demo

# TensorFlow grows in a long process, so each slice gets a process of its own. All run, and then any failure counts.
RUN_SLICES = $(MAKE) --no-print-directory --keep-going

# The slices are the folders and files at the top of tests/. The longest start first, so that the jobs end together.
LONGEST = tests/capture tests/export tests/mappings tests/pipeline tests/test_docs.py tests/layers
ALL_SLICES = $(sort $(shell find tests -name 'test_*.py' | cut -d/ -f1,2))
SLICES = $(addprefix slice/,$(LONGEST) $(filter-out $(LONGEST),$(ALL_SLICES)))

test: $(VENV)/.installed
	@$(RUN_SLICES) --jobs=$(JOBS) --output-sync lint $(SLICES)

test-quick: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m unit $(shell grep -rl --include='test_*.py' mark.unit tests)

# The floors of pyproject.toml.
OLDEST = torch==2.8.0 tensorflow==2.19.0 keras==3.8.0 ai-edge-litert==2.2.0

test-oldest:
	@$(RUN_SLICES) VENV=.venv-oldest PINS="$(OLDEST)" .venv-oldest/.installed
	@$(RUN_SLICES) VENV=.venv-oldest --jobs=$(JOBS) --output-sync $(SLICES)

test-slow: $(VENV)/.installed
	@$(RUN_SLICES) $(addprefix slow/,$(shell grep -rl --include='test_*.py' mark.slow tests))

slice/%:
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $*

slow/%:
	$(BIN)/pytest -q -m slow $*

docs: $(VENV)/.installed
	$(BIN)/transplant layers --schema > docs/spec.schema.json
	$(BIN)/python -m benchmarks.coverage table

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[test]" $(PINS)
	touch $@
