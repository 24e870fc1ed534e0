"""Flags, settings, the home folder and the files in it."""
