"""The sweep engine. Only `block`, `launch` and `sweeping` load Pallas."""
