"""Makes the site match a provisioning file. `service.py` is the way in."""
