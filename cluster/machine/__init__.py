"""This machine: its devices, their speed and their limits. Internal."""
