"""Running imports and exports."""
