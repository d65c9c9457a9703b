PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
LOWEST ?= build/lowest
LOWEST_EXTRAS ?= examples,flax,tensorflow,torch,transformers
LOWEST_INSTALL := $(LOWEST)/bin/pip install --quiet --prefer-binary --constraint $(LOWEST)/pins.txt
BENCHMARKS ?= engine_speed compile_time cycle_speed placement report_page cluster streaming loops \
	scoreboard scaled_down awkward_sizes dataflows products large_tensors plans scaling decoding generation

.PHONY: setup demo test test-quick test-slow test-slurm test-lowest browser lint bench conformance fuzz

setup: .venv/.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The demo needs neither TensorFlow nor PyTorch, which take most of the download.
.venv/.examples: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[examples]'
	touch $@

# With its dependencies, tf-keras would write the full TensorFlow over tensorflow-cpu.
.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev,examples,flax,tensorflow,torch,transformers]'
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps tf-keras
	touch $@ .venv/.examples

demo: .venv/.examples
	cd examples/fc_mnist && out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
		$(BIN)/python run.py --mode train_and_eval --cs_ip local --model_dir "$$out"

browser:
	tests/reports/install_chromium.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/basedpyright
	$(BIN)/lint-imports

test: setup
	$(MAKE) --no-print-directory --jobs=2 --keep-going lint test-quick

# Many tests start Python anew, and where it may not write bytecode it would compile us each time.
test-quick: setup browser
	$(BIN)/python -m compileall -q codegen dialects estimator_api frontends passes wafer_model waferc
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

test-slow: setup browser
	$(BIN)/pytest -q -m slow

test-slurm: setup
	tests/cluster/with_slurm.sh $(BIN)/pytest -q -rs tests/cluster/on_slurm.py

# The oldest versions that pyproject.toml allows: first alone, then with the extras, which raise some.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) tests/lowest_bounds.py > $(LOWEST)/pins.txt
	$(LOWEST_INSTALL) --editable . pytest onnxruntime cryptography tensorboard
	$(LOWEST)/bin/pytest -q -m 'not slow' tests/release tests/waferc/test_cli.py \
		tests/waferc/test_options.py tests/reports/test_report_files.py tests/reports/test_sweep.py \
		tests/robustness/test_stored_formats.py tests/passes/contest/test_place_command.py \
		tests/estimator_api/test_run.py tests/cluster/test_estimator_on_a_system.py \
		-k 'not estimator_api.tf'
	$(PYTHON) tests/lowest_bounds.py $(LOWEST_EXTRAS) > $(LOWEST)/pins.txt
	$(LOWEST_INSTALL) --editable '.[$(LOWEST_EXTRAS)]'
	$(LOWEST)/bin/pytest -q -m 'not slow' tests/estimator_api/test_adapters.py tests/frontends/torch

# Every benchmark runs, even after one has missed a goal.
bench: setup
	@missed=; for name in $(BENCHMARKS); do \
		echo "== $$name"; $(BIN)/python -m benchmarks.$$name || missed="$$missed $$name"; \
	done; [ -z "$$missed" ] || { echo "A goal was missed in:$$missed"; exit 1; }

conformance: setup
	$(BIN)/python -m benchmarks.conformance

fuzz: setup
	$(BIN)/python -m benchmarks.fuzz.files
	$(BIN)/python -m benchmarks.fuzz
