"""Each adapter lets one kind of host call compiled programs."""
