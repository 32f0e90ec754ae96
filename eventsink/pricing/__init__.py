"""Usage into dollars."""
