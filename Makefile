PYTHON ?= python3
BIN := .venv/bin
# The generator has an environment of its own, since it pins an older protobuf than users need.
GENERATOR := .tools/protos/bin
GENERATOR_PINS := grpcio-tools==1.76.0 mypy-protobuf==3.7.0 buf-bin==1.75.0
PROTOS := $(patsubst protos/%,%,$(wildcard protos/gcs_protos/*/*.proto))
# The schema of the last release, as a descriptor image, so that no git history is needed.
RELEASED := protos/released.binpb

# The site is built from a copy of the pages, together with the files that they link to.
SITE := .tools/site/bin
SITE_PINS := zensical==0.1.9
LINKED := examples gcs/core/cycle.py common/gcs_common/work/machine.py \
	common/gcs_common/model/fencing.py

reference = $(GENERATOR)/buf build protos --output .tools/schema.binpb && \
	$(BIN)/python -m docs.generate .tools/schema.binpb

generate = cd protos && PATH="$(CURDIR)/$(GENERATOR):$$PATH" python -m grpc_tools.protoc -I. \
	--python_out=$(1) --mypy_out=quiet:$(1) $(PROTOS) && \
	PATH="$(CURDIR)/$(GENERATOR):$$PATH" python -m grpc_tools.protoc -I. \
	--grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) $(filter %_service.proto,$(PROTOS))

# Tests start thousands of Pythons, each of which would compile this package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: simulate chaos slurm-chaos demo frameworks test lint bench sweep protos check-protos release-protos
.PHONY: docs reference check-reference

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev check-reference
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: check-reference $(SITE)/.installed
	rm -rf build/manual && mkdir -p build/manual
	tar -c --exclude=docs/generate --exclude=__pycache__ --exclude=node_modules \
		README.md CHANGELOG.md docs $(LINKED) | tar -x -C build/manual
	$(SITE)/zensical build --clean --strict
	@echo "The manual is in build/site/index.html."

reference: .venv/.dev $(GENERATOR)/.installed
	$(reference)

check-reference: .venv/.dev $(GENERATOR)/.installed
	$(reference) --check

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

slurm-chaos: .venv/.dev
	$(BIN)/python -m tests.autoscaler.slurm_trials $(ARGS)

frameworks: .tools/frameworks/.installed
	.tools/frameworks/bin/pip install --quiet .
	.tools/frameworks/bin/python examples/train_through_notice.py $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

sweep: .venv/.dev
	$(BIN)/python -m benchmarks.sweep $(ARGS)

protos: $(GENERATOR)/.installed
	$(call generate,.)

check-protos: $(GENERATOR)/.installed
	$(GENERATOR)/buf lint protos
	$(GENERATOR)/buf breaking protos --against $(RELEASED)
	rm -rf .tools/fresh && mkdir .tools/fresh
	$(call generate,../.tools/fresh)
	@diff -r -x '*.proto' -x __init__.py -x __pycache__ \
		.tools/fresh/gcs_protos/v1 protos/gcs_protos/v1 \
		&& diff -r -x '*.proto' -x __init__.py -x __pycache__ \
		.tools/fresh/gcs_protos/ray protos/gcs_protos/ray \
		|| { echo "The generated code is stale: run 'make protos'."; exit 1; }

release-protos: check-protos
	$(GENERATOR)/buf build protos --exclude-source-info --output $(RELEASED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev,ray]'
	touch $@ .venv/.demo

.tools/frameworks/.installed:
	$(PYTHON) -m venv .tools/frameworks
	.tools/frameworks/bin/pip install --quiet torch==2.13.0 transformers accelerate lightning uv
	touch $@

$(GENERATOR)/.installed:
	$(PYTHON) -m venv .tools/protos
	$(GENERATOR)/pip install --quiet $(GENERATOR_PINS)
	touch $@

$(SITE)/.installed:
	$(PYTHON) -m venv .tools/site
	$(SITE)/pip install --quiet $(SITE_PINS)
	touch $@
