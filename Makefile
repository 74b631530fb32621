PYTHON ?= python3
BIN := .venv/bin

# Two workers with one thread each, so that they do not compete for cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-all lint gpu wheels

demo: .venv/.installed
	$(BIN)/detector train experiment=demo

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-all: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# $(call option,NAME,flag) gives --flag 'VALUE' if NAME is set, and $(call switch,NAME,flag) gives --flag unless it is 0.
option = $(if $($(1)),--$(2) '$(subst ','\'',$($(1)))')
switch = $(if $(filter-out 0,$($(1))),--$(2))

# These two run in the active Python and install nothing. docs/gpu.md lists their variables.
gpu:
	@$(PYTHON) -m scripts.gpu $(call switch,SHORT,short) $(call option,DEVICE,device) \
		$(call option,STAGES,stages) $(call option,PART,part) $(call option,MINUTES,minutes) $(call option,OUTPUT,output) \
		$(call option,DATA,data) $(call option,VAL,val) $(call option,IMAGES,images) \
		$(call option,WEIGHTS,weights) $(call option,WEIGHTS_R50,weights-r50) \
		$(call option,WEIGHTS_VIT,weights-vit) $(call option,MIN_AP,min-ap)

wheels:
	@$(PYTHON) -m scripts.wheels $(call option,FOR_PYTHON,python) $(call option,FOR_MACHINE,machine) \
		$(call option,HAS,has) $(call switch,ONNX,onnx)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.installed
