"""The graph of the paged and continuous layouts, with one matcher for each op."""
