"""Many runs on the production set-up while things break, and then a look at what is left."""
