"""One module for each form that a mask can take."""
