"""All that only makes a run faster."""
