"""This package holds what the formats share with each other, with the adapters and with the compatible stores."""
