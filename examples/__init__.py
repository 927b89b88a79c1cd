"""Rewards, environments and small tasks to copy from."""
