# Works in the active environment if that has a Paddle, and otherwise in .venv.
PYTHON ?= python3
HAS_PADDLE := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('paddle') and 1 or '')")
ifeq ($(HAS_PADDLE),)
  PY := $(CURDIR)/.venv/bin/python
  ENVIRONMENT := .venv/ready
else
  PY := $(PYTHON)
endif
CSRC := $(shell find csrc tests/build/probe -type f)

.PHONY: install wheel run test test-install check-cuda check-rocm check-sanitizers bench lint format

install: $(ENVIRONMENT)
	$(PY) -m pip install -q -e ".[test]"

wheel: install
	rm -rf dist
	$(PY) -m pip wheel -q --no-deps -w dist .

run: install
	$(PY) -m paddle_custom_ops

test: install
	$(PY) -m pytest

test-install: install
	$(PY) -m pytest -m install

check-cuda: install
	bash .ci/cuda $(PY) -m pytest -m cuda

check-rocm: install
	bash .ci/rocm $(PY) -m pytest -m rocm

check-sanitizers: install
	$(PY) -m pytest -m sanitizers

bench: install
	$(PY) benchmarks/run.py

lint: build/lint/ready
	build/lint/bin/ruff check .
	build/lint/bin/ruff format --check .
	build/lint/bin/mypy
	@build/lint/bin/clang-format --dry-run --Werror $(CSRC)

format: build/lint/ready
	build/lint/bin/ruff format .
	build/lint/bin/ruff check --fix .
	@build/lint/bin/clang-format -i $(CSRC)

.venv/ready:
	$(PYTHON) -m venv .venv
	$(PY) -m pip install -q paddlepaddle==3.3.1
	touch $@

build/lint/ready: .ci/lint-requirements.txt
	$(PYTHON) -m venv build/lint
	build/lint/bin/python -m pip install -q -r $<
	touch $@
