"""What every app may use: errors, mail, the broker and database helpers. It has no models."""
