PYTHON ?= python3

.PHONY: demo test lint reference docs
.PRECIOUS: .venv-%/installed

# The tests start dozens of processes, each of which would compile JAX's sources again.
unexport PYTHONDONTWRITEBYTECODE

demo: .venv-examples/installed
	.venv-examples/bin/python examples/train.py $(ARGS)

test: .venv-test/installed
	.venv-test/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(ARGS)

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

reference: .venv-dev/installed
	.venv-dev/bin/python docs/make_reference.py

docs: .venv-dev/installed
	.venv-dev/bin/mkdocs build

# One environment for each extra in pyproject.toml. uv fills it in seconds, from one shared cache.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --editable ".[$*]"
	touch $@
