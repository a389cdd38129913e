"""Run both models in float64, and record every value that they compute."""
