"""Helpers, tables of cases and float64 references."""
