"""The same tests, written for rankwise and for each of torch's harnesses."""
