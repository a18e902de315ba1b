"""Bad calls by family, each under the start of the message that it must get."""
