"""The checks behind `jaxops.testing`, which the tests of jaxops' own ops run too."""
