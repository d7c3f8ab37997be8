"""dbt: its command line and profile, its artifacts, and what they say of a run."""
