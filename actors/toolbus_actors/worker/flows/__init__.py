"""Running flows: tools whose steps are recorded, so that any copy of the worker can replay them and go on."""
