"""What every op is built on: checks, settings, gradient rules and sweeps."""
