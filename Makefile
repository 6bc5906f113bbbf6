# Every target sets up what it needs. ARGS goes to pytest, the demo or the benchmark:
#   make vm-quick ARGS='--kernel 6.12 -k oom'

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export PYTHONUNBUFFERED := 1

BIN := .venv/bin
SCENARIOS := $(BIN)/pytest -v -p no:cacheprovider $(ARGS)
# An emulated guest keeps one core busy.
GUESTS ?= 2
SIDE_BY_SIDE := --no-print-directory --keep-going --jobs=$(GUESTS)

# The runs of test-all. Each is also a target, such as matrix-6.12. The first two run everything,
# and most of the others what depends on the kernel.
MATRIX := real 6.1 5.10 6.1-mglru 6.12 6.18 newest bcc-6.1 bcc-6.12 kprobe smp swap thp soak \
	soak-classic
TRACING := $(addprefix vm-tests/test_,reclaim.py kills.py stalls.py effective.py)
COUNTING := vm-tests/test_reclaim.py -k 'own_limit or kubepods_limit or node_wide'
options.real := vm-tests -m real --slow
options.6.1 := vm-tests -m 'not real' --slow
options.5.10 := $(TRACING) --kernel 5.10
options.6.1-mglru := $(TRACING) --mglru on
options.6.12 := $(TRACING) --kernel 6.12
options.6.18 := $(TRACING) --kernel 6.18 vm-tests/test_dashboard.py \
	vm-tests/test_findings.py::test_a_kernel_that_ignores_memory_min
options.newest := $(TRACING) --kernel newest
options.bcc-6.1 := $(COUNTING) --loader bcc
options.bcc-6.12 := $(COUNTING) --kernel 6.12 --loader bcc
options.kprobe := $(TRACING) --kernel 5.10 --probes kprobe \
	vm-tests/test_faults.py::test_a_write_that_a_kretprobe_misses_is_still_found
options.smp := $(TRACING) --kernel newest --cpus 2
options.swap := $(TRACING) --kernel newest --swap
options.thp := $(TRACING) --kernel newest --thp
options.soak := vm-tests/test_soak.py --kernel newest --mglru on --soak 30
options.soak-classic := vm-tests/test_soak.py --kernel newest --mglru off --soak 10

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
	$(SCENARIOS) vm-tests -m 'not real' $(LABEL)

vm-real: setup
	$(SCENARIOS) vm-tests -m real $(LABEL)

matrix-%: setup
	$(SCENARIOS) $(or $(options.$*),$(error $* is not one of $(MATRIX))) $(LABEL)

demo: setup
	$(BIN)/python vm-tests/demo.py $(ARGS)

bench: setup
	PYTHONPATH=vm-tests:tests $(BIN)/python bench/run.py $(ARGS)

include deploy/packaging.mk
