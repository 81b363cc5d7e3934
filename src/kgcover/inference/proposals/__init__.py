"""The search for the triples that are likeliest to be missing."""
