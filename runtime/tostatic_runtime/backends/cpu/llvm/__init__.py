"""A builder of LLVM IR as plain text, with values whose Python operators emit instructions."""
