"""Web services: a base URL for http steps, and pages of JSON as a copy's source."""
