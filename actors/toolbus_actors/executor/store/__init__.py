"""What is stored: the journal, its index, and the state that its records add up to. All SQL is here."""
