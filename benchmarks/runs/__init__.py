"""Running steps: triggers, schedules, Stop, lost workers and leases."""
