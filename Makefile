PYTHON ?= python3

.PHONY: demo test

demo: .venv-examples/installed
	.venv-examples/bin/python examples/train.py $(ARGS)

test: .venv-test/installed
	.venv-test/bin/python -m pytest -n auto --maxprocesses 4 $(ARGS)

# One environment for each extra in pyproject.toml.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
