"""How ranks find each other and are linked, before there is an engine."""
