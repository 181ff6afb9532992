"""A call's life: its records, the state that they add up to, and the rules for what comes next."""
