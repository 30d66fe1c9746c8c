"""Tasks on Ray Data, and the dealer that hands their rows to the ranks."""
