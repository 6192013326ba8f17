"""ROS 2 with no ROS installed: message types, a DDS publisher, and bags."""
