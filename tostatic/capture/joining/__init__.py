"""How the Python values of different paths become one."""
