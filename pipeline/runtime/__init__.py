"""Live streams: their settings, driver processes, sockets, event loop and recording."""
