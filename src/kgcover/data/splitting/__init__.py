"""The split into training, validation, calibration and test triples."""
