"""Stated here as well as in pyproject.toml, since a checkout that is not installed has no metadata to ask."""

VERSION = "0.1.0"
