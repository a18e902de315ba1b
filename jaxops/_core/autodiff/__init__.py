"""What turns a written-out gradient into an op. Every use of `jax.interpreters` is here."""
