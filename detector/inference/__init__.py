"""Running a trained detector over images, and scoring what it finds."""
