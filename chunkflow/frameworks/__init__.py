"""Adapters for training frameworks. Each is imported, with its framework, on first use."""
