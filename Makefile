# `make run` streams the simulated sensor; ARGS adds options, as in: make run ARGS="--frames 100"
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# A strict editable install lets mypy and editors resolve `vlip.*`. It links each file, so it is
# redone when a directory gains or loses one.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
EDITABLE := --config-settings editable_mode=strict --editable
SOURCE_DIRECTORIES := $(shell find calibration drivers models package pipeline tools -type d ! -name __pycache__)
KERNEL_DIRECTORY := pipeline/backends/bundled_kernels
# For two cores, since many tests wait for sockets and child processes.
TEST_PROCESS_COUNT ?= 3
# Idle OpenMP and BLAS threads spin on the cores that the other processes need. A file runs in one
# process, so that its fixtures fit each model once, and files start in the order of collection.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(TEST_PROCESS_COUNT) --dist loadfile --no-loadscope-reorder

.PHONY: run test test-quick lint docs shipped kernels

run: .venv/run.stamp
	$(BIN)/vlip-stream --sensor soli $(ARGS)

test: .venv/test.stamp
	$(PYTEST) $(ARGS)

test-quick: .venv/test.stamp
	$(PYTEST) -m "not slow" $(ARGS)

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(MYPY_ARGS)
	$(BIN)/lint-imports

# After any change to a command's options, or to a public function's signature or docstring.
docs: .venv/test.stamp
	$(BIN)/python docs/generate_reference.py

FIT_SHIPPED_MODEL = $(BIN)/vlip fit --sensor $(1) --profile $(2) --steps $(3) --overwrite --out models/shipped/$(2).vlip

shipped: .venv/test.stamp
	$(call FIT_SHIPPED_MODEL,soli,soli,19000)
	$(call FIT_SHIPPED_MODEL,soli,deep-soli,14700)
	$(call FIT_SHIPPED_MODEL,soli,bgt60tr13c-gesture,13600)
	$(call FIT_SHIPPED_MODEL,capacitive,capacitive,15000)
	$(call FIT_SHIPPED_MODEL,capacitive,phone,17000)
	$(call FIT_SHIPPED_MODEL,capacitive,muca,10000)
	$(call FIT_SHIPPED_MODEL,capacitive,mtk,20000)
	$(call FIT_SHIPPED_MODEL,tof,tof,6000)
	$(call FIT_SHIPPED_MODEL,tof,diffuse-tof,1500) --width 128
	$(call FIT_SHIPPED_MODEL,tmf8820,tmf8820,10000)
	$(call FIT_SHIPPED_MODEL,tmf8820,tmf8820-distances,6000)

# After any change to a shipped model's layers, or to the summary's nodes.
kernels: .venv/test.stamp
	rm -f $(KERNEL_DIRECTORY)/*
	for model in models/shipped/*.vlip; do $(BIN)/vlip compile $$model --out $(KERNEL_DIRECTORY) || exit; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml $(SOURCE_DIRECTORIES) | $(BIN)/python
	$(INSTALL) $(EDITABLE) .
	touch $@

.venv/test.stamp: pyproject.toml $(SOURCE_DIRECTORIES) | $(BIN)/python
	$(INSTALL) $(EDITABLE) ".[test]"
	touch $@ .venv/run.stamp
