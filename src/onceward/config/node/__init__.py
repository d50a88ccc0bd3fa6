"""A node: following the center, and putting each version to use whole or not at all."""
