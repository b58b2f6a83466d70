"""Private. One module per compiler; none reads a clock or judges an output."""
