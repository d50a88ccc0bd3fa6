"""The agent on a node, which follows the center and applies each version whole or not at all."""
