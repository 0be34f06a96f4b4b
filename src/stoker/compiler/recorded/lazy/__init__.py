"""Keeps the deterministic start of samples that draw, behind lazy handles."""
