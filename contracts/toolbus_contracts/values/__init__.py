"""The JSON form of Python values that msgspec cannot encode by itself. `inputs.to_json` is the way in."""
