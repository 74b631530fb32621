# Needs checkpoint and source. `detector predict --help` lists every key.
