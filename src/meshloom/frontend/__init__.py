"""Readers of users' programs and files."""
