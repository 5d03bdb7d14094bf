PYTHON ?= python3
UV := .uv/bin/uv --quiet
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: run test lint benchmark install constraints

run: install
	.venv/bin/dvc repro

test: install
	.venv/bin/pytest --quiet --numprocesses 2 --dist loadgroup

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

benchmark: install
	.venv/bin/python benchmarks/run.py

install: .venv/installed

# Re-resolves every library to its latest release.
constraints: .uv/bin/uv
	$(UV) pip compile --universal --no-header --no-annotate --upgrade \
		--extra dev --extra ray --output-file constraints.txt pyproject.toml

# uv finds the Python of .python-version, or downloads it, whichever version $(PYTHON) is.
.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --root-user-action ignore --target .uv uv

.venv/installed: .python-version pyproject.toml constraints.txt | .uv/bin/uv
	PATH="$$PATH:/usr/local/bin:/usr/bin" $(UV) venv --clear --seed .venv
	$(UV) pip install --python .venv --compile-bytecode --constraint constraints.txt --editable ".[dev,ray]"
	touch $@
