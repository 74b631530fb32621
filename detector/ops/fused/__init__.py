"""Several of a layer's passes over memory in one kernel."""
