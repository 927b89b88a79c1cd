"""A run's flags, command line, metrics, logs, checkpoints and export."""
