"""Compares two stored runs. This package reads runs and writes nothing."""
