"""Where rows are stored: each format with its source and its writer."""
