"""Linear models: the fitted first head, the bag-of-words baseline and calibration."""
