"""The backward step of one op, which the tape and the static transform share."""
