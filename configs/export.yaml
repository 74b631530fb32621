# Needs checkpoint. `detector export --help` lists every key.
