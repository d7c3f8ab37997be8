"""The code that runs each built-in kind of step. `kinds` registers them."""
