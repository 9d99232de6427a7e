PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test slow manual oldest lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/mmrnet demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow"

slow: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow

manual: install
	$(BIN)/python -m pytest tests/manual.py

oldest: install
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --clear --python 3.12 build/oldest
	$(BIN)/uv pip install --python build/oldest --resolution lowest-direct --editable ".[dev]"
	OMP_NUM_THREADS=1 build/oldest/bin/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/speed.py $(if $(STUDY),--study "$(STUDY)")
	$(if $(TILES),$(BIN)/python benchmarks/slides.py "$(TILES)")
