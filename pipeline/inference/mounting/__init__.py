"""Converting the answers of a stream from the frame of its sensor to that of its rig."""
