"""`make gpu`. It needs only the standard library, and drives the product through its command line."""
