"""The workflows that prompt a user, and record what the sensor then sees."""
