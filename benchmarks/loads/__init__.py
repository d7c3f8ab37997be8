"""Moving rows: copies, replication, change data capture, Singer taps, bastions and remote agents."""
