PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
OLDEST := .venv-oldest
READY := .venv/.ready

.PHONY: install demo docs reference test test-quick test-oldest lint wheel

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[medical,onnx,dev]'
	# Two of the tests' references pin an attrs and a pandas that are too old for the rest, and work with the new.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps dp-accounting lifelines
	touch $@

demo: $(READY)
	$(BIN)/mixmin demo

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-quick: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m "not slow"

# The same tests at the lower bounds of pyproject.toml. It downloads another torch, so CI leaves it out.
test-oldest:
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --resolution lowest-direct --editable '.[medical,onnx]'
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --editable '.[medical,onnx,dev]'
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --no-deps dp-accounting lifelines
	$(OLDEST)/bin/pytest $(or $(TESTS),--numprocesses auto --maxprocesses 4)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHONPATH=. $(BIN)/python .ci/no_circles.py

docs: $(READY)
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

reference: $(READY)
	$(BIN)/python -m mixmin.config.reference docs/config.md
	$(BIN)/python docs/write_commands.py > docs/commands.md

wheel: $(READY)
	.ci/check-wheel
