"""Every module here registers the step kinds that it lists in `KINDS`.

The web server imports these modules too, so import connectors and drivers inside the functions that use them.
"""
