# Every target sets up what it needs. ARGS goes to pytest, the demo or the benchmark:
#   make vm-quick ARGS='--kernel 6.12 -k oom'

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export PYTHONUNBUFFERED := 1

BIN := .venv/bin
SCENARIOS := $(BIN)/pytest vm-tests -v -p no:cacheprovider $(ARGS)
QUICK := $(SCENARIOS) -m 'not real'
# An emulated guest keeps one core busy.
GUESTS ?= 2
SIDE_BY_SIDE := --no-print-directory --keep-going --jobs=$(GUESTS)

# The runs of test-all. Each is also a target, such as matrix-6.12.
MATRIX := real 6.1 5.10 6.1-mglru 6.12 6.18 newest bcc-6.1 bcc-6.12 kprobe smp swap thp
options.real := -m real --slow
options.6.1 := --slow
options.5.10 := --kernel 5.10
options.6.1-mglru := --mglru on
options.6.12 := --kernel 6.12
options.6.18 := --kernel 6.18
options.newest := --kernel newest --slow
options.bcc-6.1 := --loader bcc
options.bcc-6.12 := --kernel 6.12 --loader bcc
options.kprobe := --probes kprobe
options.smp := --cpus 2
options.swap := --swap
options.thp := --thp

# Output is shown as it comes, with each line marked by its run.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
LABEL = 2>&1 | sed -u 's/^/[$@] /'

.PHONY: test test-all setup lint unit vm vm-quick vm-real demo bench

test: lint unit vm

test-all: lint unit
	@$(MAKE) $(SIDE_BY_SIDE) $(addprefix matrix-,$(MATRIX))

setup:
	@scripts/setup

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

unit: setup
	$(BIN)/pytest tests $(ARGS)

vm: setup
	@$(MAKE) $(SIDE_BY_SIDE) vm-real vm-quick

vm-quick: setup
	$(QUICK) $(LABEL)

vm-real: setup
	$(SCENARIOS) -m real $(LABEL)

matrix-%: setup
	$(QUICK) $(or $(options.$*),$(error $* is not one of $(MATRIX))) $(LABEL)

demo: setup
	$(BIN)/python vm-tests/demo.py $(ARGS)

bench: setup
	PYTHONPATH=vm-tests:tests $(BIN)/python bench/run.py $(ARGS)

include deploy/packaging.mk
