PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# pip compiles nothing here, and without cached bytecode every import of PyTorch and TensorFlow takes 20 s more.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow docs lint

demo: $(VENV)/.installed
	$(BIN)/transplant demo

# TensorFlow grows in a long process, so each folder of tests gets a process of its own.
test: lint
	@set -e; for slice in tests/*/ "$$(echo tests/test_*.py)"; do \
		case "$$slice" in *__pycache__*|*frozen*) continue;; esac; \
		echo "pytest $$slice"; $(BIN)/pytest -q $$slice; \
	done

test-slow: $(VENV)/.installed
	@set -e; for file in $$(grep -rl --include='test_*.py' 'mark.slow' tests); do \
		echo "pytest $$file"; $(BIN)/pytest -q -m slow $$file; \
	done

docs: $(VENV)/.installed
	$(BIN)/transplant layers --schema > docs/spec.schema.json
	$(BIN)/python -m benchmarks.coverage table

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[test]"
	touch $@
