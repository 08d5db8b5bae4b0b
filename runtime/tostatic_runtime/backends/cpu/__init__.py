"""The native back end: from the loop IR to machine code, as functions `status f(context, arguments, results)`."""
