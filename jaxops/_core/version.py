"""The release, for the package's metadata and for the files that it writes."""

VERSION = "0.5.0"
