PYTHON ?= python3
DEVICE ?= cpu
FOLDER ?= output
BIN := .venv/bin

.PHONY: train train-vision ui test test-ui test-all test-slow test-accelerator test-defaults test-real test-heads test-moe test-families test-base test-estimates lint soak wheel-check figures peer peer-venv docs lock

train: .venv/.ready
	$(BIN)/python tools/train.py -c configs/sft.yaml --device $(DEVICE)

train-vision: .venv/.ready
	$(BIN)/python examples/draw_receipts.py output/receipts
	$(BIN)/python tools/train.py -c configs/vision.yaml --device $(DEVICE)

ui: .venv/.ready
	@mkdir -p "$(FOLDER)"
	$(BIN)/erniekit ui "$(FOLDER)"

test: .venv/templates/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m "not slow"

# What CI runs, and all that is too slow for it.
test-all: test test-ui test-defaults test-slow test-real wheel-check

# The page in headless Chromium, which is taken from PATH or from $CHROMIUM.
test-ui: .venv/.ready
	$(BIN)/python -m pytest -n 2 -q -m "not slow" tests/ui/in_browser.py

# Most tests of several ranks, all of the plug-in device, and further seeds and cases.
test-slow: .venv/templates/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m slow
	$(BIN)/python -m pytest -q -m slow tests/ui/in_browser.py

# Of those, only sharding, half precision, kernels and memory on the plug-in device.
test-accelerator: .venv/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -q tests/accelerator

# The real model learns a table of classes with no setting tuned.
test-defaults: .venv/.ready
	$(BIN)/python -m pytest -q tests/real_defaults.py

# The main job on the real model, a real vision model's loss, and the load of a large one.
test-real: .venv/.ready
	$(BIN)/python -m pytest -q tests/real_model.py tests/real_vision.py tests/real_loading.py

# Tunes the real model as a reward model and as a classifier, and loads both in transformers.
test-heads: .venv/.ready peer-venv
	$(BIN)/python -m pytest -q -rP tests/real_heads.py

# Tunes the real Granite, which is 2.7 GB, and needs 10 GB of memory.
test-moe: .venv/.ready peer-venv
	$(BIN)/python -m pytest -q -rP tests/real_moe.py

# OLMo 2 1B and SmolLM3 3B, which are 9 GB, against transformers. Needs 16 GB of memory.
test-families: .venv/.ready peer-venv
	$(BIN)/python -m pytest -q -rP tests/real_families.py

test-base: .venv/.ready
	$(BIN)/python -m pytest -q -rP tests/real_base.py

# Trains two real models, and needs 8 GB of memory.
test-estimates: .venv/.ready
	$(BIN)/python -m pytest -q -rP tests/real_estimates.py

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The long form of the suite's kill -9 test, and of its signals to two ranks.
soak: .venv/.ready
	ERNIEKIT_TEST_KILLS=24 ERNIEKIT_TEST_SIGNALS=24 $(BIN)/python -m pytest -q -k at_random_moments

# PYTHON=python3.13 runs this check on Python 3.13.
wheel-check:
	PYTHON=$(PYTHON) bash tools/check_wheel.sh

# Every figure of the docs, in about two hours on two cores. FIGURES names parts and options.
figures: .venv/.ready peer-venv
	$(BIN)/python benchmarks/figures.py $(FIGURES)

# Renews tests/goldens from transformers, peft and TRL.
peer: peer-venv .venv/templates/.ready
	PYTHONPATH=tests $(BIN)/python -m peer.renew

# The benchmarks need this too.
peer-venv: .venv-peer/.ready

docs: .venv/.ready
	$(BIN)/python tools/settings_reference.py > docs/settings.md
	$(BIN)/python tools/dialects_reference.py

# Needs uv. One set of pins serves Python 3.10 to 3.12.
lock:
	uv pip compile setup.cfg --extra cpu --extra dev --extra paddlenlp --universal --python-version 3.10 \
		--no-header --no-annotate --quiet --output-file requirements/pinned.txt

# The pins include PaddleNLP and its NumPy 1. Python 3.13 has neither, and so takes no pins.
.venv/.ready: requirements/pinned.txt setup.cfg setup.py $(wildcard erniekit/ops/cpu/csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 10) <= sys.version_info < (3, 14) else "Python 3.10 to 3.13 is needed. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	if $(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 13))'; \
	then $(BIN)/python -m pip install --quiet --no-deps --requirement requirements/pinned.txt; \
	else $(BIN)/python -m pip install --quiet --editable '.[cpu,dev]'; fi
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	@touch $@

# Real chat templates are others' files, so the tests take them from TRL's wheel. No code of it runs.
.venv/templates/.ready: .venv/.ready requirements/peer.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(@D) \
		$$(grep '^trl==' requirements/peer.txt)
	@touch $@

.venv-peer/.ready: requirements/peer.txt
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --quiet --requirement requirements/peer.txt
	@touch $@
