"""The names that vlip's writer and reader of bags share. Importing it needs no extra."""

TOPIC_NAMESPACE = "/vlip"
TF_TOPIC = "/tf"
STATIC_TF_TOPIC = "/tf_static"
FRAME_TOPIC_NAME = "frame"
METADATA_TOPIC_NAME = "metadata"  # a sibling of the frames' topic: the sensor and profile, as JSON
COMPLEX_AXIS_LABEL = "real_imaginary"  # the last dimension of a MultiArray of complex numbers
