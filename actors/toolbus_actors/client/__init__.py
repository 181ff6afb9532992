"""The library that apps and operators call the bus with."""
