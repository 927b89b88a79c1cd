"""What only our own experiments need. It is not installed with plainrl."""
