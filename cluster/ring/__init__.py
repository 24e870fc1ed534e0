"""Deployments, and the way of a request through one."""
