PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/kgcover demo --data
	$(BIN)/kgcover demo

test: install
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

# PIP_FIND_LINKS, or TORCH_BACKEND=cpu, can offer a CPU build of torch, which saves several GB.
# DVC refuses a dvc.lock that git ignores, so git has an empty one and skips its changes.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt \
		$(foreach link,$(PIP_FIND_LINKS),--find-links $(link)) \
		$(if $(TORCH_BACKEND),--torch-backend $(TORCH_BACKEND)) --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m kgcover.warmup
	-git update-index --skip-worktree dvc.lock
	touch $@
