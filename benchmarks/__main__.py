"""Run one benchmark: `python -m benchmarks NAME [ARGUMENT ...]`."""

import argparse
import importlib
import pkgutil
import sys

from benchmarks import suites


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser.add_argument("name", choices=names)
    name = parser.parse_args(sys.argv[1:2]).name
    sys.argv[:2] = [f"{parser.prog} {name}"]
    # Imported only now, since each suite needs other packages.
    importlib.import_module(f"{suites.__name__}.{name}").main()


if __name__ == "__main__":
    main()
