"""Arrays in, arrays out: the methods, with no knowledge of AnnData or of plots."""
