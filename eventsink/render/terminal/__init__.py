"""A transcript for the terminal: `pairing` orders records, `transcript` words them, and `screen` lays them out."""
