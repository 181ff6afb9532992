"""The executor: owns a call from acceptance to outcome."""
