PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# These depend on no timing, so they can share the machine.
PARALLEL := $(addprefix tests/integration/,long test_replay.py test_transcripts.py test_fuzz.py test_doctor.py)

.PHONY: run demo test integration check bench

run: $(READY)
	$(BIN)/compaction-proxy serve $(ARGS)

demo: $(READY)
	$(BIN)/compaction-proxy demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n auto --ignore=tests/integration $(ARGS)

integration: $(READY)
	bash .ci/install-programs
	$(BIN)/pytest -q -n auto --dist loadfile $(PARALLEL) $(ARGS)
	$(BIN)/pytest -q tests/integration $(addprefix --ignore=,$(PARALLEL)) $(ARGS)

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m tests.bench $(ARGS)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv
	$(BIN)/uv pip install -q --python $(BIN)/python -r requirements-dev.txt
	$(BIN)/uv pip install -q --python $(BIN)/python --no-deps -e .
	touch $@
