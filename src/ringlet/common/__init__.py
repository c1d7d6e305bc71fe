"""What every other part may use. It imports nothing but torch."""
