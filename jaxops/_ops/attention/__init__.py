"""Attention: its checks and choice of route, the two routes, and rotary positions."""
