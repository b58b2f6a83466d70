"""Find out what the machine can do, load the models, and pair each model with its backends as cases."""
