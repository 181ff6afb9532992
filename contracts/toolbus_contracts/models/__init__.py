"""Models: the five capabilities, what a model declares, and which models match a call."""
