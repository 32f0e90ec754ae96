"""This package runs an agent again through a recorded session. Each runtime adds only its stand-ins to it."""
