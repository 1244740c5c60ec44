"""Bytes from a disk or a service."""
