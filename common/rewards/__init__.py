"""Rewards: built-in ones, the user's, and models."""
