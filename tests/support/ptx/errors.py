"""The two ways in which executing PTX can fail."""


class Fault(Exception):
    """The kernel did something that is wrong on a GPU."""


class Unsupported(Exception):
    """The kernel needs something that is not modelled here."""
