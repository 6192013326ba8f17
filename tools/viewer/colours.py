"""The RGB colours that the viewer's drawings and plots share."""

POSE_COLOUR = (255, 190, 60)
INTERVAL_COLOUR = (70, 130, 200)
SAMPLE_COLOUR = (110, 170, 240)
TRUTH_COLOUR = (90, 220, 130)
PINCH_COLOUR = (255, 90, 200)
EVENT_COLOUR = (170, 90, 255)
VELOCITY_COLOUR = (240, 240, 240)
LABEL_COLOUR = (255, 255, 255)
SENSOR_COLOUR = (150, 150, 150)

COLOUR_KEY = "Orange: estimate. Blue: uncertainty.\nGreen: truth. Violet: event."
