PYTHON ?= python3
# The torch to install first, such as TORCH=torch==2.13.0. By default pip takes the newest.
TORCH ?= torch
# With NO_VENV=1, every target uses PYTHON and its packages. That is the default on Colab, which cannot make a .venv.
NO_VENV ?= $(COLAB_RELEASE_TAG)
override VENV := $(if $(NO_VENV),,.venv)
RUN := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
STAMPS := $(or $(VENV),build)
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
# As for the stored results. Another device or number of threads rounds differently, and so gives another run.
ONE_CPU_THREAD := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1
PYTEST := $(RUN) -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo gym parity course reproduce test quick lint

# For one process, python does what torchrun does, and does not need the machine's host name to resolve.
demo: $(STAMPS)/core.stamp
	$(RUN) grpo.py

gym: $(STAMPS)/gym.stamp
	$(RUN) -m benchmark.gym

parity: $(STAMPS)/core.stamp
	$(ONE_CPU_THREAD) $(RUN) -m examples.parity runs/parity-start
	$(ONE_CPU_THREAD) $(RUN) grpo.py --model runs/parity-start --dataset runs/parity-start/train.jsonl \
		--eval-dataset runs/parity-start/test.jsonl --reward examples/parity.py:last_word \
		--max-new-tokens 20 --prompts-per-step 16 --epochs 2 --learning-rate 5e-4

course: $(STAMPS)/plot.stamp

reproduce: $(STAMPS)/benchmark.stamp
	$(ONE_CPU_THREAD) $(RUN) -m benchmark.learning --experiments parity:grpo parity:rloo parity:ppo parity:gpo --seeds 3

test: $(STAMPS)/test.stamp
	$(PYTEST)

quick: $(STAMPS)/test.stamp
	$(PYTEST) -m "not slow"

lint: $(STAMPS)/test.stamp
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# A virtual environment is made again only if it has no pip, or if its Python is too old.
$(STAMPS)/core.stamp: pyproject.toml
	@$(RUN) $(NEW_ENOUGH) 2>/dev/null || $(PYTHON) $(NEW_ENOUGH) || \
		{ echo "plainrl needs Python 3.11 or later. Install one, and name it: make PYTHON=python3.11 $(MAKECMDGOALS)"; exit 1; }
ifneq ($(VENV),)
	@{ $(RUN) $(NEW_ENOUGH) && $(RUN) -m pip --version; } >/dev/null 2>&1 || $(PYTHON) -m venv --clear $(VENV) || \
		{ echo "Python cannot make a virtual environment. On Ubuntu or Debian: sudo apt install python3-venv"; exit 1; }
endif
	@echo "Installing torch, unless it is there. On Linux, its CUDA build is a download of several GB."
	$(RUN) -m pip install "$(TORCH)"
	$(RUN) -m pip install -e .
	@mkdir -p $(STAMPS) && touch $@

$(STAMPS)/gym.stamp: $(STAMPS)/core.stamp
	$(RUN) -m pip install -e ".[reasoning-gym]"
	@touch $@

$(STAMPS)/plot.stamp: $(STAMPS)/core.stamp
	$(RUN) -m pip install -e ".[plot]"
	@touch $@

# The last TRL that has a PPO trainer goes into a folder of its own.
$(STAMPS)/benchmark.stamp: $(STAMPS)/core.stamp
	$(RUN) -m pip install -e ".[benchmark]"
	$(RUN) -m pip install --upgrade --no-deps --target build/trl-1.12.0 trl==1.12.0
	@touch $@

$(STAMPS)/test.stamp: $(STAMPS)/benchmark.stamp
	$(RUN) -m pip install -e ".[test]"
	@touch $@
